"""The judge against people, and people against each other: what `agreement.json` holds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import Literal

from pydantic import BaseModel

from mev_wan.errors import InputError
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.ratings.sheet import Item, Key, answers_of
from mev_wan.evaluation.statistics.agreement import RatingPair, kappa, spearman
from mev_wan.evaluation.statistics.intervals import Bootstrap, Estimate
from mev_wan.progress import track

JUDGE, PEOPLE = "judge", "people"

Answers = Mapping[Item, float]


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
