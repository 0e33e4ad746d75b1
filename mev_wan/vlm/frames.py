"""The frames that a model is shown for a question."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.read import frames_at
from mev_wan.errors import InputError
from mev_wan.vlm.model import Question

Reader = Callable[[list[float]], Iterator[NDArray[np.uint8]]]  # the pictures at these seconds of the source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frames:
    """`count` frames, one from the middle of each equal part of a stretch."""

    read: Reader
    start: float
    seconds: float
    count: int

    @classmethod
    def spread(cls, read: Reader, start: float, seconds: float, fps: float, max_frames: int) -> "Frames":
        return cls(read, start, seconds, max(1, round(min(seconds * fps, max_frames))))

    @classmethod
    def of(cls, question: Question, max_frames: int) -> "Frames":
        """Raises `InputError` if the video cannot be read. A stretch is cut short where the video ends."""
        media = question.media
        length = video_seconds(media)
        seconds = min(length, question.end or math.inf) - question.start
        if seconds <= 0:
            raise InputError(f"{media}: lasts {length:.2f} s, so it shows nothing from {question.start:.2f} s on")
        if seconds * question.fps > max_frames + 1:
            _warn_once(max_frames)
        return cls.spread(
            lambda times: frames_at(media, times, length=times[-1]), question.start, seconds, question.fps, max_frames
        )

    @property
    def fps(self) -> float:
        return self.count / self.seconds

    @property
    def times(self) -> list[float]:
        """In seconds from the start of the stretch."""
        return [(index + 0.5) / self.fps for index in range(self.count)]

    def pictures(self, max_side: int) -> Iterator[Image.Image]:
        """One at a time, shrunk to fit `max_side`. Raises `InputError` at any damage."""
        for pixels in self.read([self.start + time for time in self.times]):
            picture = Image.fromarray(pixels)
            picture.thumbnail((max_side, max_side))
            yield picture

    def labelled(self, max_side: int) -> Iterator[tuple[str, Image.Image]]:
        """Each picture, with the timestamp that goes before it."""
        return zip((f"Frame at {time:.2f} s:" for time in self.times), self.pictures(max_side), strict=True)

    def sampling(self) -> dict[str, float]:
        return {"temperature": 0, "fps": round(self.fps, 3), "frames": self.count}


@cache
def _warn_once(max_frames: int) -> None:
    logger.warning("The model sees only %d frames a call, fewer than asked for. `max_frames` raises that.", max_frames)
