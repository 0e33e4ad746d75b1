"""The boundaries between a video's events: pairing two lists of them, and joining those of a long video's chunks."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from mev_wan.annotation.marks import Span

EPSILON = 1e-9  # 1.1 − 0.6 is a little over 0.5 in floating point
SLACK = 0.5  # seconds: a gap or an overlap up to this is one boundary, loosely marked


def boundaries(spans: Sequence[Span]) -> list[float]:
    """Every start and end but the outermost, in order. An end and a start within SLACK count once, at their middle."""
    all_starts, all_ends = {start for start, _ in spans}, {end for _, end in spans}
    shared = all_starts & all_ends
    starts = [time for time in sorted(all_starts)[1:] if time not in shared]
    ends = [time for time in sorted(all_ends)[:-1] if time not in shared]
    pairs = match_times(starts, ends, SLACK)
    alone = {*starts, *ends} - {starts[i] for i, _ in pairs} - {ends[j] for _, j in pairs}
    return sorted({*shared, *alone, *((starts[i] + ends[j]) / 2 for i, j in pairs)})


def match_times(left: Sequence[float], right: Sequence[float], tolerance: float) -> list[tuple[int, int]]:
    return match(np.abs(np.subtract.outer(left, right)), tolerance)


def match(distances: NDArray[np.float64], tolerance: float) -> list[tuple[int, int]]:
    """One-to-one pairs of a row and a column: as many as can lie within `tolerance`, and of those the closest."""
    near = distances <= tolerance + EPSILON
    rows, columns = linear_sum_assignment(np.where(near, distances, 1 + distances[near].sum()))
    return [(row, column) for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if near[row, column]]


def temporal_iou(left: Sequence[Span], right: Sequence[Span]) -> NDArray[np.float64]:
    """Intersection over union, [left, right]."""
    rows, columns = np.reshape(left, (-1, 1, 2)), np.reshape(right, (1, -1, 2))
    early, late = np.minimum(rows, columns), np.maximum(rows, columns)
    return (early[..., 1] - late[..., 0]).clip(0) / (late[..., 1] - early[..., 0])


OVERLAP = 0.25  # of a chunk, at least


def overlapping_chunks(seconds: float, length: float) -> list[Span]:
    if seconds <= length:
        return [(0.0, seconds)]
    steps = math.ceil((seconds - length) / (length * (1 - OVERLAP)))
    starts = [round((seconds - length) * step / steps, 3) for step in range(steps + 1)]
    return [(start, round(start + length, 3)) for start in starts[:-1]] + [(starts[-1], seconds)]


def stitch(spans: Sequence[Span], found: Sequence[Sequence[float]]) -> list[float]:
    """The boundaries that were `found` in each chunk, in the video's seconds, as one list.

    A chunk counts up to a little past the middle of each overlap. A boundary that both chunks find counts once.
    """
    joined: list[float] = []
    for index, ((start, end), times) in enumerate(zip(spans, found, strict=True)):
        low = (spans[index - 1][1] + start) / 2 - SLACK / 2 if index else start
        high = (spans[index + 1][0] + end) / 2 + SLACK / 2 if index + 1 < len(spans) else end
        earlier = joined[-1] + SLACK if joined else start
        joined += sorted({time for time in times if max(low, earlier, start) < time < min(high, end)})
    return joined
