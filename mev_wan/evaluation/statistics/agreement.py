"""How far two raters agree, with intervals that resample by prompt."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from mev_wan.evaluation.statistics.intervals import Array, Bootstrap, Estimate

_FLAT = 1e-12  # a spread below this is rounding


class RatingPair(NamedTuple):
    """What two raters gave the same thing."""

    prompt: str
    first: float
    second: float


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
