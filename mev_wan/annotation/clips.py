"""The frames that the later stages look at: an event's, or a whole take's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mev_wan.data import Footage, Take
from mev_wan.data.media import Media
from mev_wan.data.video_reader import frames_at


class Clip(NamedTuple):
    """A stretch of one file, in that file's seconds."""

    media: Media
    start: float
    end: float

    def frames(self, fps: float, size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
        """At least two, unless the file ends first."""
        return frames_at(self.media, even_times(self.start, self.end, max(2, (self.end - self.start) * fps)), size)


def event_clips(footage: Footage, take: Take) -> list[Clip]:
    files, events = footage.media(take), take.timeline.events
    if footage.is_whole(take):
        return [Clip(files[0], event.start, event.end) for event in events]
    return [Clip(media, 0.0, event.duration) for media, event in zip(files, events, strict=True)]


def annotated_span(take: Take) -> tuple[float, float]:
    return take.timeline.events[0].start, take.timeline.duration


def even_times(start: float, end: float, count: float) -> list[float]:
    """The middles of about `count` equal parts, and of one at least."""
    parts = max(1, round(count))
    return [start + (index + 0.5) * (end - start) / parts for index in range(parts)]


def fitted_size(footage: Footage, take: Take, long_side: int) -> tuple[int, int]:
    """The take's own shape at this size, in even numbers, so that next to nothing is cropped."""
    height, width = footage.size(take)
    scale = long_side / max(height, width) / 2
    return 2 * math.ceil(round(height * scale, 6)), 2 * math.ceil(round(width * scale, 6))
