"""The frames that a model is shown for a question."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from mev_wan.data.decoding import video_seconds
from mev_wan.data.media import Media
from mev_wan.data.video_reader import frames_at
from mev_wan.errors import InputError
from mev_wan.vlm.questions import Question


@dataclass(frozen=True)
class Frames:
    """`count` frames, one from the middle of each equal part of a stretch."""

    media: Media
    start: float
    seconds: float
    count: int

    @classmethod
    def of(cls, question: Question, max_frames: int) -> "Frames":
        """Raises `InputError` if the video cannot be read. A stretch is cut short where the video ends."""
        media = question.media
        length = video_seconds(media)
        seconds = min(length, question.end or math.inf) - question.start
        if seconds <= 0:
            raise InputError(f"{media}: lasts {length:.2f} s, so it shows nothing from {question.start:.2f} s on")
        return cls(media, question.start, seconds, max(1, round(min(seconds * question.fps, max_frames))))

    @property
    def fps(self) -> float:
        return self.count / self.seconds

    @property
    def times(self) -> list[float]:
        """In seconds from the start of the stretch."""
        return [(index + 0.5) / self.fps for index in range(self.count)]

    def labels(self) -> list[str]:
        """The words that go before each frame."""
        return [f"Frame at {time:.2f} s:" for time in self.times]

    def pictures(self, max_side: int) -> Iterator[Image.Image]:
        """One at a time, shrunk to fit `max_side`. Raises `InputError` at any damage."""
        times = [self.start + time for time in self.times]
        for pixels in frames_at(self.media, times, length=times[-1]):
            picture = Image.fromarray(pixels)
            picture.thumbnail((max_side, max_side))
            yield picture

    def sampling(self) -> dict[str, float]:
        return {"temperature": 0, "fps": round(self.fps, 3), "frames": self.count}
