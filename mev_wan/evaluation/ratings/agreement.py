"""The judge against people, and people against each other: what `agreement.json` holds.

The intervals of κ and of the rank correlation resample by prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.stats import rankdata

from mev_wan.errors import InputError
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.ratings.sheet import Item, Key, answers_of
from mev_wan.evaluation.statistics.intervals import Array, Bootstrap, Estimate
from mev_wan.progress import track

JUDGE, PEOPLE = "judge", "people"
_FLAT = 1e-12  # a spread below this is rounding

Answers = Mapping[Item, float]


class RatingPair(NamedTuple):
    """What two raters gave the same thing."""

    prompt: str
    first: float
    second: float


class MetricAgreement(BaseModel):
    questions: int  # that both answered
    same: float | None  # the share of those with the same answer
    kappa: Estimate
    videos: int  # for which both answered all of this metric's questions
    spearman: Estimate  # of those videos' scores


class RaterPair(BaseModel):
    raters: tuple[str, str]
    metrics: dict[str, MetricAgreement]


class Agreement(BaseModel):
    format_version: Literal[1]
    seed: int
    questions: int
    unanswered: dict[str, int]  # by rater
    pairs: list[RaterPair]


def agreement(key: Key, people: Mapping[str, Answers], judge: Answers, bootstrap: Bootstrap) -> Agreement:
    """With several people, `people` is their median answer. An even split of yes and no counts in no κ."""
    if taken := people.keys() & {JUDGE, PEOPLE}:
        raise InputError(f"a rater cannot be called {taken.pop()}; name the sheet, as in NAME=SHEET")
    items = list(key.items().values())
    pooled = {item: median(given) for item in items if (given := [own[item] for own in people.values() if item in own])}
    raters = {JUDGE: judge, PEOPLE: pooled, **people}
    couples = [(JUDGE, PEOPLE)] * (len(people) > 1) + list(combinations([JUDGE, *people], 2))
    pairs = [
        RaterPair(raters=(a, b), metrics={name: _agree(key, name, raters[a], raters[b], bootstrap) for name in METRICS})
        for a, b in track(couples, "Resampling", delay=2)
    ]
    unanswered = {name: len(items) - len(raters[name]) for name in (JUDGE, *people)}
    return Agreement(format_version=1, seed=bootstrap.seed, questions=len(items), unanswered=unanswered, pairs=pairs)


def judge_answers(key: Key, methods: Sequence[Method] = ()) -> dict[Item, float]:
    """Those in the key, or those in `methods`: the same videos, judged again."""
    if not methods:
        return {item: key.videos[item.video].judge[item.unit] for item in key.items().values()}
    if (names := {video.method for video in key.videos.values()}) != {method.name for method in methods}:
        raise InputError(f"give results for the sheet's methods, by their names: {', '.join(sorted(names))}")
    judged = {(m.name, r.prompt_key, r.seed): r for m in methods for r in m.results}
    answers: dict[Item, float] = {}
    for name, video in key.videos.items():
        result = judged.get((video.method, video.prompt_key, video.seed))
        if result and (judgement := result.judgement):
            if video.video_hash and result.video_hash not in (None, video.video_hash):
                raise InputError(f"{result.video_path}: the video that was judged is not the one that people rated")
            if cause := video.asked.difference(result.asked):
                raise InputError(f"{result.video_path}: people and the judge were given different prompts: {cause}")
            answers |= {Item(name, unit): given for unit, given in answers_of(judgement).items() if unit in video.judge}
    return answers


def _agree(key: Key, metric: str, first: Answers, second: Answers, bootstrap: Bootstrap) -> MetricAgreement:
    items = [item for item in key.items().values() if item.metric == metric]
    asked, by_video = Counter(item.video for item in items), defaultdict(list)
    for item in items:
        if item in first and item in second:
            by_video[item.video].append(RatingPair(key.videos[item.video].story, first[item], second[item]))
    units = [pair for pairs in by_video.values() for pair in pairs if 0.5 not in (pair.first, pair.second)]
    videos = [
        RatingPair(pairs[0].prompt, fmean(pair.first for pair in pairs), fmean(pair.second for pair in pairs))
        for video, pairs in by_video.items()
        if len(pairs) == asked[video]
    ]
    same = fmean(pair.first == pair.second for pair in units) if units else None
    by_unit, by_rank = kappa(units, bootstrap), spearman(videos, bootstrap)
    return MetricAgreement(questions=len(units), same=same, kappa=by_unit, videos=len(videos), spearman=by_rank)


def kappa(pairs: Iterable[RatingPair], bootstrap: Bootstrap) -> Estimate:
    """Cohen's κ with quadratic weights, 1 − E(x − y)² / E(x − y′)², which for yes or no is the plain κ.

    It is undefined when both raters always give the same one answer.
    """

    def statistic(drawn: Array) -> Array:
        count, x, y, squares, errors = drawn.sum(1).T
        return 1 - _ratio(errors / count, squares / count - 2 * x * y / count**2)

    columns = (group.T for group in _by_prompt(pairs))
    sums = [(len(x), x.sum(), y.sum(), x @ x + y @ y, (x - y) @ (x - y)) for x, y in columns]
    return bootstrap.estimate(statistic, np.array(sums))


def spearman(pairs: Iterable[RatingPair], bootstrap: Bootstrap) -> Estimate:
    """Rank correlation, with ties sharing their mean rank. It is undefined when either rater's values are all equal."""

    def statistic(drawn: Array) -> Array:
        ranks = rankdata(np.moveaxis(drawn, -1, 0).reshape(2, len(drawn), -1), axis=-1, nan_policy="omit")
        x, y = np.nan_to_num(ranks - np.nanmean(ranks, -1, keepdims=True))
        return _ratio((x * y).sum(1), np.sqrt((x * x).sum(1) * (y * y).sum(1)))

    groups = _by_prompt(pairs)
    table = np.full((len(groups), max(map(len, groups), default=0), 2), np.nan)
    for row, group in zip(table, groups, strict=True):
        row[: len(group)] = group
    return bootstrap.estimate(statistic, table)


def _by_prompt(pairs: Iterable[RatingPair]) -> list[Array]:
    groups: dict[str, list[tuple[float, float]]] = {}
    for prompt, first, second in sorted(pairs):
        groups.setdefault(prompt, []).append((first, second))
    return [np.array(group, float) for group in groups.values()]


def _ratio(above: Array, below: Array) -> Array:
    return above / np.where(below > _FLAT, below, np.nan)
