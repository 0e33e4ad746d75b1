"""How often the 95% intervals hold the truth, in simulation: python -m benchmarks.studies.interval_coverage"""

import numpy as np

from mev_wan.evaluation.statistics.intervals import Bootstrap, Observation
from mev_wan.progress import track

EVENTS, SEEDS = 3, 5
EASE = (2.8, 1.2)  # each prompt's chance of a right event is Beta(EASE)
TRUTH = EASE[0] / sum(EASE)
WEAKER = 0.9  # the baseline's chance, as a share of that


def coverage(prompts: int, trials: int, resamples: int) -> dict[str, float]:
    """Of a mean, of a paired difference, and of a mean that wrongly takes each video as a prompt of its own."""
    rng, hits = np.random.default_rng(0), np.zeros(3)
    for trial in track(range(trials), f"{prompts} prompts", delay=2):
        ease, bootstrap = rng.beta(*EASE, (prompts, 1)), Bootstrap(trial, resamples)
        ours, theirs = (
            [Observation(str(prompt), score) for prompt, row in enumerate(scores.tolist()) for score in row]
            for scores in (rng.binomial(EVENTS, chance, (prompts, SEEDS)) / EVENTS for chance in (ease, WEAKER * ease))
        )
        apart = [Observation(str(video), one.score) for video, one in enumerate(ours)]
        found = bootstrap.mean(ours), bootstrap.difference(ours, theirs), bootstrap.mean(apart)
        truths = TRUTH, (1 - WEAKER) * TRUTH, TRUTH
        hits += [(one.low or 0) <= truth <= (one.high or 0) for one, truth in zip(found, truths, strict=True)]
    return dict(zip(("mean", "difference", "by video"), (hits / trials).tolist(), strict=True))


if __name__ == "__main__":
    for count in (5, 10, 32, 128):
        print(count, "prompts:", coverage(count, trials=1_000, resamples=4_000))
