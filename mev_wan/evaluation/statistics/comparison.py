"""Methods' scores, their paired differences and their breakdowns: what `statistics.json` holds."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Literal

from pydantic import BaseModel

from mev_wan.evaluation.methods import Method, check_comparable, story
from mev_wan.evaluation.protocol.prompts import Target
from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.evaluation.results.summary import cautions
from mev_wan.evaluation.statistics.intervals import CONFIDENCE, Bootstrap, Estimate, Observation
from mev_wan.progress import track

UNKNOWN_JUDGE = "not recorded"
Group = tuple[int, str]  # its place among the groups, and its label
Row = tuple[VideoResult, dict[str, float]]  # a video, or one of its events, and the scores that it has


class Summary(BaseModel):
    judged: int
    missing: int  # the judge's call failed; in no mean
    scores: dict[str, Estimate]


class MethodSummary(Summary):
    judges: list[str]
    cautions: list[str] = []


class Difference(BaseModel):
    """`method` − `baseline`."""

    method: str
    baseline: str
    scores: dict[str, Estimate]
    left_out: dict[str, list[str]]  # for each of the two, the prompts that it has an answer for and the other lacks


class Comparison(BaseModel):
    format_version: Literal[1]
    confidence: float
    seed: int
    resamples: int
    columns: list[str]
    methods: dict[str, MethodSummary]
    differences: list[Difference]
    breakdowns: dict[str, dict[str, dict[str, Summary]]]  # by what, group, method


def compare(methods: Sequence[Method], bootstrap: Bootstrap | None = None) -> Comparison:
    """Each method is compared with each one before it, unless they had different judges."""
    check_comparable(methods)
    bootstrap = bootstrap or Bootstrap()
    rows = {method.name: [(result, method.scores(result)) for result in method.results] for method in methods}
    columns = list(dict.fromkeys([*METRICS, *(name for own in rows.values() for _, row in own for name in row)]))

    def summary(chosen: list[Row], names: Sequence[str]) -> Summary:
        missing = sum(result.judgement is None for result, _ in chosen)
        scores = {name: bootstrap.mean(_column(chosen, name)) for name in names}
        return Summary(judged=len(chosen) - missing, missing=missing, scores=scores)

    def difference(baseline: str, method: str) -> Difference:
        ours, theirs = rows[method], rows[baseline]
        scores = {name: bootstrap.difference(_column(ours, name), _column(theirs, name)) for name in columns}
        a, b = ({result.prompt_key for result, _ in own if result.judgement} for own in (ours, theirs))
        left_out = {method: sorted(a - b), baseline: sorted(b - a)}
        return Difference(method=method, baseline=baseline, scores=scores, left_out=left_out)

    grouped: dict[tuple[str, Group], dict[str, list[Row]]] = defaultdict(lambda: {name: [] for name in rows})
    for name, own in rows.items():
        for by, group, row in _memberships(own):
            grouped[by, group][name].append(row)
    breakdowns: dict[str, dict[str, dict[str, Summary]]] = {by: {} for by in (*VIDEO_GROUPINGS, "event_share")}
    for (by, (_, label)), members in track(sorted(grouped.items()), "Resampling", delay=2):
        names = ("eea", "tga") if by == "event_share" else METRICS
        breakdowns[by][label] = {name: summary(chosen, names) for name, chosen in members.items()}

    summaries = {
        method.name: MethodSummary(
            **dict(summary(rows[method.name], columns)),
            judges=_judges(method.results),
            cautions=cautions(method.results),
        )
        for method in methods
    }
    judges = {name: set(own.judges) - {UNKNOWN_JUDGE} for name, own in summaries.items()}
    pairs = [(a, b) for a, b in combinations(rows, 2) if judges[a] & judges[b] or not (judges[a] and judges[b])]
    return Comparison(
        format_version=1,
        confidence=CONFIDENCE,
        seed=bootstrap.seed,
        resamples=bootstrap.resamples,
        columns=columns,
        methods=summaries,
        differences=[difference(*pair) for pair in pairs],
        breakdowns=breakdowns,
    )


def _column(rows: Iterable[Row], name: str) -> list[Observation]:
    return [Observation(story(result), scores.get(name), result.variant_id) for result, scores in rows]


def _memberships(rows: Iterable[Row]) -> Iterator[tuple[str, Group, Row]]:
    for result, scores in rows:
        for by, grouping in VIDEO_GROUPINGS.items():
            yield from ((by, group, (result, scores)) for group in grouping(result))
        judged = result.judgement
        for n, event in enumerate(result.events):
            verdicts = {"eea": float(judged.executed[n].ok), "tga": float(judged.grounded[n].ok)} if judged else {}
            yield "event_share", by_share(event), (result, verdicts)


def _judges(results: Iterable[VideoResult]) -> list[str]:
    said = [result.provenance for result in results if result.judgement]
    names = ([one.judge, one.model_version, f"rubric {one.rubric}"] if one else [UNKNOWN_JUDGE] for one in said)
    return sorted({", ".join(dict.fromkeys(filter(None, parts))) for parts in names})


SECONDS = (5, 10, 20, 40)
PERCENTS = (15, 30, 50)


def by_event_count(result: VideoResult) -> list[Group]:
    count = len(result.events)
    return [(count, f"{count} event{'s' * (count > 1)}")] if count else []


def by_duration(result: VideoResult) -> list[Group]:
    """The events' annotated seconds together: how much the video had to squeeze in."""
    seconds = [event.duration for event in result.events if event.duration is not None]
    return [_bin(sum(seconds), SECONDS, " s")] if seconds else []


def by_attribute(result: VideoResult) -> list[Group]:
    """A video has an attribute if any of its events does."""
    return sorted({(0, name) for event in result.events for name, holds in event.attributes.items() if holds})


def by_share(event: Target) -> Group:
    return _bin(100 * event.share, PERCENTS, "%")


VIDEO_GROUPINGS: dict[str, Callable[[VideoResult], list[Group]]] = {
    "event_count": by_event_count,
    "duration": by_duration,
    "attribute": by_attribute,
}


def _bin(value: float, edges: Sequence[int], unit: str) -> Group:
    index = bisect_right(edges, round(value, 6))
    if index == 0:
        return index, f"under {edges[0]}{unit}"
    return index, f"{edges[-1]}{unit} or more" if index == len(edges) else f"{edges[index - 1]}–{edges[index]}{unit}"
