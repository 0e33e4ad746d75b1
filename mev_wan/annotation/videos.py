"""The videos that a stage works on, and the frames that it samples from them."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mev_wan.data import Footage, Skipped, Take
from mev_wan.data.footage import videos_folder
from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import VIDEO_SUFFIXES, Media, is_hidden, videos_in, visible_files
from mev_wan.data.video.read import frames_at
from mev_wan.errors import printable

logger = logging.getLogger(__name__)


def find_videos(footage: Path) -> tuple[dict[str, Media], list[Skipped]]:
    """The videos, by the ids that `Footage(footage)` finds them under; and those whose name cannot be an id."""
    folder = videos_folder(footage)
    paths = [path for path in videos_in(folder) if not _is_alias(path, folder)]
    videos = {path.relative_to(folder).as_posix(): Media(path.absolute()) for path in paths}
    if folder != footage:
        logger.info("Only %s is searched, as later stages will look there", folder)
    if others := {path.suffix.lower() or "no suffix" for path in visible_files(folder)} - VIDEO_SUFFIXES:
        logger.info("Ignored, as they are not videos: %s", printable(", ".join(sorted(others))))
    odd = [name for name in videos if printable(name).strip() != name]
    for name in odd:
        del videos[name]
    return videos, [Skipped(printable(name), "its name is not UTF-8 or starts with a space; rename it") for name in odd]


def media_seconds(media: Media) -> float:
    return max(round(video_seconds(media), 3), 1e-3)


def _is_alias(path: Path, folder: Path) -> bool:
    """A link to a video that is listed anyway, such as those beside LosslessCut's projects."""
    if not path.is_symlink() or not path.exists():
        return False
    target, root = path.resolve(), folder.resolve()
    return target.name == path.name and target.is_relative_to(root) and not is_hidden(target, root)


class Clip(NamedTuple):
    """A stretch of one file, in that file's seconds."""

    media: Media
    start: float
    end: float

    def frames(self, fps: float, size: tuple[int, int]) -> Iterator[NDArray[np.uint8]]:
        """The clip's frames at about `fps`: at least two, unless the file ends first."""
        return frames_at(self.media, even_times(self.start, self.end, max(2, (self.end - self.start) * fps)), size)


def event_clips(footage: Footage, take: Take) -> list[Clip]:
    files, events = footage.media(take), take.timeline.events
    if footage.is_whole(take):
        return [Clip(files[0], event.start, event.end) for event in events]
    return [Clip(media, 0.0, event.duration) for media, event in zip(files, events, strict=True)]


def annotated_span(take: Take) -> tuple[float, float]:
    return take.timeline.events[0].start, take.timeline.duration


def even_times(start: float, end: float, count: float) -> list[float]:
    """The middle of each of `count` equal parts. `count` is rounded, and is at least 1."""
    parts = max(1, round(count))
    return [start + (index + 0.5) * (end - start) / parts for index in range(parts)]


def fitted_size(footage: Footage, take: Take, long_side: int) -> tuple[int, int]:
    """An even height and width that keep the take's aspect ratio, so that almost nothing is cropped."""
    height, width = footage.size(take)
    scale = long_side / max(height, width) / 2
    return 2 * math.ceil(round(height * scale, 6)), 2 * math.ceil(round(width * scale, 6))
