"""Picking a video's frames by timestamp."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mev_wan.data.video.decoding import Seeker, Shown, open_video, timed_frames, video_seconds
from mev_wan.data.video.media import Media, find_media
from mev_wan.data.video.picture import Picture
from mev_wan.errors import InputError, located
from mev_wan.timeline.frames import check_positive

_EPSILON = 1e-6  # seconds; a time that lands on a frame's start gets that frame, whatever the rounding


class VideoInfo(NamedTuple):
    height: int  # as a player shows it
    width: int
    fps: float  # where the rate varies, an average or the nominal rate
    seconds: float


def describe_video(media: Media) -> VideoInfo:
    """Decodes only the first frame."""
    (first,) = frames_at(media, [0.0])
    with open_video(media) as (_, stream):
        fps = float(stream.average_rate or stream.guessed_rate or 25)
    return VideoInfo(first.shape[0], first.shape[1], fps, video_seconds(media))


def read_video(source: str | Path, fps: float = 16) -> NDArray[np.uint8]:
    """uint8 [T,H,W,3], upright, from a file or `shard.tar::name.mp4`. Frame i is what a player shows at (i + ½)/fps."""
    check_positive(fps=fps)
    frames = frames_at(find_media(source), frame_centres(count(), fps))
    first = next(frames)
    return np.fromiter(chain([first], frames), np.dtype((np.uint8, first.shape)))  # np.stack would hold two copies


def frame_centres(indices: Iterable[int], fps: float) -> Iterator[float]:
    return ((index + 0.5) / fps for index in indices)


def count_frames(media: Media, fps: float) -> int:
    """As many as `read_video` returns. All are decoded, to find any damage, but an unchanged file's only once."""
    return _count_version(media, fps, media.stamp())


@lru_cache(maxsize=256)
def _count_version(media: Media, fps: float, stamp: object) -> int:
    return sum(1 for _ in frames_at(media, frame_centres(count(), fps), (16, 16)))


def frames_at(
    media: Media, times: Iterable[float], size: tuple[int, int] | None = None, length: float | None = None
) -> Iterator[NDArray[np.uint8]]:
    """The picture on screen at each of the ascending `times`, in one pass that converts only those frames, once.

    With no `length` this stops where the video does, after one frame at least. With one, the video must last about
    that many seconds, and its last frame stands for any time past its end.
    """
    needed = 0.0 if length is None else length - min(max(0.1 * length, 0.25), 1.0)
    pending = iter(times)
    time = next(pending, math.inf)
    convert, pixels = Picture(size), None

    def picture(shown: Shown) -> NDArray[np.uint8]:
        with located(media):
            return convert(shown)

    def wanted() -> float:
        return needed if time == math.inf else time

    for shown in timed_frames(media, Seeker(wanted)):
        if time + _EPSILON < shown.until:
            pixels = picture(shown)
            while time + _EPSILON < shown.until:
                yield pixels
                time = next(pending, math.inf)
        if time == math.inf and shown.until >= needed:
            return
    if shown.until < needed:
        raise InputError(f"{media}: lasts {shown.until:.2f} s, but its annotations need {length:.2f} s")
    if length is not None:
        pixels = picture(shown)
        yield from (pixels for _ in chain([time], pending))
    elif pixels is None:
        yield picture(shown)
