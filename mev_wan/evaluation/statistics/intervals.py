"""Means and paired differences, with bootstrap intervals that resample whole prompts.

The videos of one prompt are correlated, so resampling videos would give too narrow an interval.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from mev_wan.errors import InputError

CONFIDENCE = 0.95
RESAMPLES = 4_000
MIN_PROMPTS = 5  # fewer have too few distinct resamples to say anything
_BATCH_CELLS = 1 << 20

Array = NDArray[np.float64]


class Observation(NamedTuple):
    prompt: str
    score: float | None  # None if the judge gave no answer
    wording: int = 0  # methods are paired on the same wording


class Estimate(BaseModel):
    """`value` is None where it is undefined, and the interval also with fewer than `MIN_PROMPTS` prompts."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    prompts: int = 0

    def text(self, sign: str = "") -> str:
        if self.value is None:
            return "–"
        interval = "" if self.low is None else f" [{self.low:{sign}z.3f}, {self.high:{sign}z.3f}]"
        return f"{self.value:{sign}z.3f}{interval}"


@dataclass(frozen=True)
class Bootstrap:
    seed: int = 0
    resamples: int = RESAMPLES

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"the seed must not be negative, and is {self.seed}")

    def mean(self, sample: Iterable[Observation]) -> Estimate:
        """Videos weigh equally, as in MEV-Eval."""
        return self._weighted(_means_and_counts(sample))

    def difference(self, sample: Iterable[Observation], baseline: Iterable[Observation]) -> Estimate:
        """`sample` − `baseline`, on the prompts that both have a score for.

        A prompt's weight is its smaller count of videos, so with nothing missing this is the difference of the means.
        """
        ours, theirs = _means_and_counts(sample), _means_and_counts(baseline)
        shared = ((key, ours[key], theirs[key]) for key in ours if key in theirs)
        return self._weighted({key: (a - b, min(m, n)) for key, (a, m), (b, n) in shared})

    def estimate(self, statistic: Callable[[Array], Array], table: Array) -> Estimate:
        """`table` has a row for each prompt. `statistic` maps R such tables to R values, NaN where undefined."""
        count = len(table)
        value = float(statistic(table[None])[0]) if count else math.nan
        if math.isnan(value) or count < MIN_PROMPTS:
            return Estimate(value=None if math.isnan(value) else value, prompts=count)
        rng, batch = np.random.default_rng(self.seed), max(1, _BATCH_CELLS // table.size)
        sizes = [min(batch, self.resamples - done) for done in range(0, self.resamples, batch)]
        draws = np.concatenate([statistic(table.take(rng.integers(count, size=(n, count)), 0)) for n in sizes])
        # Plain percentiles are too narrow for few prompts. Widen them as Student's t widens the normal.
        tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, (1 - CONFIDENCE) / 2))
        low, high = np.nanquantile(draws, [tail, 1 - tail])
        return Estimate(value=value, low=min(low, value), high=max(high, value), prompts=count)

    def _weighted(self, means_and_counts: dict[tuple[str, int], tuple[float, int]]) -> Estimate:
        rows: dict[str, Array] = {}
        for (prompt, _), (mean, count) in means_and_counts.items():
            rows[prompt] = rows.get(prompt, 0) + np.array([mean * count, count])
        return self.estimate(lambda drawn: drawn[..., 0].sum(1) / drawn[..., 1].sum(1), np.array(list(rows.values())))


def _means_and_counts(sample: Iterable[Observation]) -> dict[tuple[str, int], tuple[float, int]]:
    """Sorted, so that the order of the videos changes nothing."""
    scores: dict[tuple[str, int], list[float]] = {}
    for prompt, score, wording in sample:
        if score is not None:
            scores.setdefault((prompt, wording), []).append(score)
    return {key: (math.fsum(values) / len(values), len(values)) for key, values in sorted(scores.items())}
