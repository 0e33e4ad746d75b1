"""Methods' scores, their paired differences and their breakdowns: what `statistics.json` holds."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Literal

from pydantic import BaseModel

from mev_wan.evaluation.methods import Method, check_comparable
from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.evaluation.results.write import cautions
from mev_wan.evaluation.statistics.intervals import CONFIDENCE, Bootstrap, Estimate, Observation
from mev_wan.progress import track

SECONDS, PERCENTS = (5, 10, 20, 40), (15, 30, 50)  # where the breakdowns' bins end
BREAKDOWNS = {
    "event_count": "Number of events",
    "duration": "Annotated duration",
    "attribute": "Attribute of any event",
    "event_share": "An event's share of its video",
}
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
    breakdowns: dict[str, dict[str, dict[str, Summary]]] = {by: {} for by in BREAKDOWNS}
    for (by, (_, label)), members in track(sorted(grouped.items()), "Resampling", delay=2):
        names = ("eea", "tga") if by == "event_share" else METRICS
        breakdowns[by][label] = {name: summary(chosen, names) for name, chosen in members.items()}

    summaries = {}
    for method in methods:
        overall, results = dict(summary(rows[method.name], columns)), method.results
        summaries[method.name] = MethodSummary(**overall, judges=_judges(results), cautions=cautions(results))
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
    return [Observation(result.story, scores.get(name), result.variant_id) for result, scores in rows]


def _judges(results: Iterable[VideoResult]) -> list[str]:
    known = [result.provenance for result in results if result.judgement]
    names = ([one.judge, one.model_version, f"rubric {one.rubric}"] if one else [UNKNOWN_JUDGE] for one in known)
    return sorted({", ".join(dict.fromkeys(filter(None, parts))) for parts in names})


def _memberships(rows: Iterable[Row]) -> Iterator[tuple[str, Group, Row]]:
    """Each breakdown and group that a video, or one of its events, belongs to."""
    for row in rows:
        result, events, judged = row[0], row[0].events, row[0].judgement
        if events:
            yield "event_count", (len(events), f"{len(events)} event{'s' * (len(events) > 1)}"), row
        if seconds := [event.duration for event in events if event.duration is not None]:
            yield "duration", _bin(sum(seconds), SECONDS, " s"), row
        for name in {name for event in events for name, holds in event.attributes.items() if holds}:
            yield "attribute", (0, name), row
        for n, event in enumerate(events):
            verdicts = {"eea": float(judged.executed[n].ok), "tga": float(judged.grounded[n].ok)} if judged else {}
            yield "event_share", _bin(100 * event.share, PERCENTS, "%"), (result, verdicts)


def _bin(value: float, edges: Sequence[int], unit: str) -> Group:
    index = bisect_right(edges, round(value, 6))
    if index == 0:
        return index, f"under {edges[0]}{unit}"
    return index, f"{edges[-1]}{unit} or more" if index == len(edges) else f"{edges[index - 1]}–{edges[index]}{unit}"
