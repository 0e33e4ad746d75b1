"""The methods' videos lined up by prompt and seed, the worst first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, zip_longest
from statistics import fmean

from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.results.read import VideoResult


@dataclass(frozen=True)
class Case:
    results: Sequence[VideoResult | None]  # one for each method

    @property
    def asked(self) -> VideoResult:
        """The result that says most about the prompt."""
        return max(filter(None, self.results), key=lambda result: (len(result.events), result.has_captions))

    @property
    def grades(self) -> list[float | None]:
        return [_grade(result) if result else None for result in self.results]


def line_up(methods: Sequence[Method]) -> list[Case]:
    """Equal seeds share a case, and a prompt's other videos fill as few as they can. Cases with no answer come last."""
    prompts: dict[str, list[dict[tuple[int, int], VideoResult]]] = defaultdict(lambda: [{} for _ in methods])
    for column, method in enumerate(methods):
        for result in method.results:
            own = prompts[result.prompt_key][column]
            own[next((result.seed, repeat) for repeat in count() if (result.seed, repeat) not in own)] = result
    cases = []
    for _, by_seed in sorted(prompts.items()):
        seeds = sorted({seed for own in by_seed for seed in own})
        shared = [seed for seed in seeds if sum(seed in own for own in by_seed) > 1]
        cases += [Case([own.pop(seed, None) for own in by_seed]) for seed in shared]
        cases += map(Case, zip_longest(*([own[seed] for seed in sorted(own)] for own in by_seed)))
    return sorted(cases, key=lambda case: fmean([grade for grade in case.grades if grade is not None] or [2]))


def _grade(result: VideoResult) -> float | None:
    """The mean of the scores. With one event, the official zeros for order and boundaries say nothing."""
    if (scores := result.scores) is None:
        return None
    return fmean(scores if len(result.events) > 1 else (scores.eea, scores.tga))
