"""A video file at its own frame rate: streamed, cut, or written again as an mp4 that browsers play."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mev_wan.data.video.decoding import open_video
from mev_wan.data.video.media import Media
from mev_wan.data.video.read import describe_video, frames_at
from mev_wan.data.video.write import write_video
from mev_wan.files.atomic import atomic_path

FINE_CRF = 12  # nearly lossless, so that raters and quality models see no artefacts of ours
MAX_FPS = 240


def is_h264_mp4(path: Path) -> bool:
    """H.264 in yuv420p, which every browser plays. Reads only the header, which must be a video's."""
    with open_video(Media(path)) as (container, stream):
        codec = stream.codec_context
        return "mp4" in container.format.name and (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def write_playable(video: Path, target: Path) -> None:
    """Copy the video if browsers play it, and otherwise convert it."""
    if is_h264_mp4(video):
        with atomic_path(target) as draft:
            shutil.copyfile(video, draft)
    else:
        Playback.open(video).write(target)


@dataclass(frozen=True)
class Playback:
    path: Path
    fps: float
    num_frames: int

    @classmethod
    def open(cls, path: Path, fps: float | None = None) -> "Playback":
        """Raises InputError if the file is not a video."""
        video = describe_video(Media(path))
        fps = fps or min(video.fps, MAX_FPS)
        return cls(path, fps, max(1, round(video.seconds * fps)))

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps

    def stretch(self, start: float, end: float) -> tuple[int, int]:
        """`first, stop` of the frames whose centres lie between these fractions of the video."""
        first, stop = (math.ceil(round(share * self.num_frames - 0.5, 6)) for share in (start, end))
        return first, stop

    def frames(self, first: int = 0, stop: int | None = None) -> Iterator[NDArray[np.uint8]]:
        indices = range(first, self.num_frames if stop is None else stop)
        return frames_at(Media(self.path), ((index + 0.5) / self.fps for index in indices), length=0.0)

    def write(self, target: Path, first: int = 0, stop: int | None = None) -> None:
        """The pictures alone, with none of the file's metadata. An odd last row or column is cut off."""
        frames = (frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2] for frame in self.frames(first, stop))
        write_video(target, frames, self.fps, FINE_CRF)
