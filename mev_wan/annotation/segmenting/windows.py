"""Long videos, in windows that overlap so that every boundary is seen with some video on both sides."""

import math
from collections.abc import Sequence

from mev_wan.annotation.marks import Span
from mev_wan.annotation.segmenting.boundaries import SLACK

OVERLAP = 0.25  # of a window, at least


def windows(seconds: float, length: float) -> list[Span]:
    if seconds <= length:
        return [(0.0, seconds)]
    steps = math.ceil((seconds - length) / (length * (1 - OVERLAP)))
    starts = [round((seconds - length) * step / steps, 3) for step in range(steps + 1)]
    return [(start, round(start + length, 3)) for start in starts[:-1]] + [(starts[-1], seconds)]


def stitch(spans: Sequence[Span], found: Sequence[Sequence[float]]) -> list[float]:
    """The boundaries that were `found` in each window, in the video's seconds, as one list.

    Each window answers up to the middle of its overlaps and a little beyond. What both report there counts once.
    """
    joined: list[float] = []
    for index, ((start, end), times) in enumerate(zip(spans, found, strict=True)):
        low = (spans[index - 1][1] + start) / 2 - SLACK / 2 if index else start
        high = (spans[index + 1][0] + end) / 2 + SLACK / 2 if index + 1 < len(spans) else end
        earlier = joined[-1] + SLACK if joined else start
        joined += sorted({time for time in times if max(low, earlier, start) < time < min(high, end)})
    return joined
