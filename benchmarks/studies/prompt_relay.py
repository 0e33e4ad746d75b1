"""Prompt Relay's penalty beside our bias, on nano with no adapter: on short events, and on events of 2 s or more.

python -m benchmarks.studies.prompt_relay
"""

from argparse import ArgumentParser

import numpy as np

from mev_wan import Event, MEVWanPipeline, Timeline
from mev_wan.evaluation.statistics.intervals import Bootstrap, Estimate, Observation
from mev_wan.generation.load import load_pipeline
from mev_wan.generation.run import sample_frames
from mev_wan.models.folder import ModelFolder
from mev_wan.toy import world
from mev_wan.toy.judge import judge

BINDINGS = ["default", "prompt-relay", "prompt-relay(sigma=0.1448)", "prompt-relay(sigma=0.1448, margin=0)"]
LONG_FRAMES, LEAST_SECONDS = 81, 2


def long_timelines(count: int, seed: int) -> list[Timeline]:
    """Held-out pairs of captions over Wan's usual length."""
    rng, least, timelines = np.random.default_rng(seed), LEAST_SECONDS * world.FPS, []
    for _ in range(count):
        first, second = world.random_timeline(rng, held_out=True, max_events=2).events
        cut = int(rng.integers(least, LONG_FRAMES - least + 1)) / world.FPS
        events = [Event(first.caption, 0, cut), Event(second.caption, cut, LONG_FRAMES / world.FPS)]
        timelines.append(Timeline(world.PROMPT, events))
    return timelines


def right_frames(pipe: MEVWanPipeline, timelines: list[Timeline], binding: str) -> list[Observation]:
    """Each video's percentage. Every binding gets the same noise."""
    requests = [(timeline, {"seed": seed, "binding": binding}) for seed, timeline in enumerate(timelines)]
    videos = sample_frames(pipe, requests, binding)
    return [Observation(str(n), 100 * float(np.mean(judge(frames, timelines[n]).right))) for n, frames in videos]


def shown(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.1f} ({estimate.low:{sign}.1f} to {estimate.high:{sign}.1f})"


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--timelines", type=int, default=128, help="of each kind; at least 5")
    parser.add_argument("--seed", type=int, default=0, help="of the draw of timelines")
    parser.add_argument("--bindings", nargs="+", default=BINDINGS, help="the others are compared with the first")
    arguments = parser.parse_args()
    kinds = [draw(arguments.timelines, arguments.seed) for draw in (world.held_out_timelines, long_timelines)]
    pipe, bootstrap = load_pipeline(ModelFolder.find("nano")), Bootstrap()
    baselines: list[list[Observation]] = []
    print("| binding | short events | difference | events of 2 s or more | difference |\n" + "|---" * 5 + "|")
    for binding in arguments.bindings:
        scores, cells = [right_frames(pipe, timelines, binding) for timelines in kinds], []
        baselines = baselines or scores
        for own, baseline in zip(scores, baselines, strict=True):
            difference = "" if own is baseline else shown(bootstrap.difference(own, baseline), "+")
            cells += [shown(bootstrap.mean(own)), difference]
        print(f"| `{binding}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
