"""The methods' videos lined up by prompt and seed, and the case that the page opens on."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, zip_longest
from pathlib import Path
from statistics import fmean

from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.results.read import VideoResult


@dataclass(frozen=True)
class Case:
    results: Sequence[VideoResult | None]  # one for each method

    @cached_property
    def asked(self) -> VideoResult:
        """The result with the most complete record of the prompt."""
        return max(filter(None, self.results), key=lambda result: (len(result.events), result.has_captions))

    @property
    def id(self) -> str:
        """For links. It stays the same when other prompts are added to the report."""
        return f"{self.asked.prompt_key}_seed{next(filter(None, self.results)).seed}"

    @cached_property
    def scores(self) -> list[dict[str, float]]:
        """For each method, the scores that mean something and their `mean`. Empty if it has no answer."""
        return [_scores(result) if result else {} for result in self.results]

    @property
    def means(self) -> list[float]:
        return [scores["mean"] for scores in self.scores if scores]


def line_up(methods: Sequence[Method]) -> list[Case]:
    """Equal seeds share a case, and a prompt's other videos fill as few as they can. The worst case comes first."""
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
    return sorted(cases, key=lambda case: fmean(case.means or [2]))  # those with no answer come last


def telling_case(cases: Sequence[Case], leader: int, playable: Container[Path]) -> Case:
    """Where method number `leader` does well and the weakest method badly, among the cases with the most videos."""
    methods = zip(*(case.scores for case in cases), strict=True)
    overall = [fmean([scores["mean"] for scores in own if scores] or [1]) for own in methods]
    weakest = overall.index(min(overall))

    def interest(case: Case) -> tuple[int, int, float]:
        videos = sum(result.video in playable for result in case.results if result)
        own = case.scores[leader].get("mean", 0)
        return videos, len(case.means), own + (own - case.scores[weakest].get("mean", own))

    return max(cases, key=interest)


def _scores(result: VideoResult) -> dict[str, float]:
    """With one event, the official zeros for order and boundaries say nothing."""
    if result.scores is None:
        return {}
    scores = {k: v for k, v in result.scores._asdict().items() if len(result.events) > 1 or k in ("eea", "tga")}
    return {name: round(score, 4) for name, score in (scores | {"mean": fmean(scores.values())}).items()}
