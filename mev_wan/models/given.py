"""Given frames: a picture to start from, a clip to go on from, or a take with one span to make again.

This reads and checks them, with no torch and no weights. `wan/conditioning.py` shows them to the transformer.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict

from mev_wan.data.video.media import find_media
from mev_wan.data.video.read import frames_at
from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError
from mev_wan.models.sampling import Sampling, is_image_model
from mev_wan.models.settings import ModelInfo
from mev_wan.options import option
from mev_wan.timeline import Timeline

SPARE_FRAMES = 2  # by which a whole take may differ from its timeline, whose length is rounded to 4n+1


def _read_redo(redo: Any) -> Any:
    if not isinstance(redo, str) or redo.isdecimal():
        return redo
    if span := re.fullmatch(r"\s*([\d.]+)\s*s?\s*[-–:]\s*([\d.]+)\s*s?\s*", redo):
        return span.groups()
    raise ValueError("must be an event's number, such as 2, or seconds, such as 1.5-3")


class Given(BaseModel):
    """What a video starts from. Pictures are paths, PIL images or arrays, and a video is a path or its frames."""

    model_config = ConfigDict(frozen=True)

    image: Any = option(None, "a picture to start from", "FILE")
    last_image: Any = option(None, "a picture to end on, for the image models that take one", "FILE")
    video: Any = option(None, "a clip to go on from; the timeline covers it too", "FILE")
    redo: Annotated[int | tuple[float, float] | None, BeforeValidator(_read_redo)] = option(
        None, "make only this event, or these seconds, of the video again", "N|START-END"
    )

    @property
    def supplied(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    @property
    def pictures(self) -> list[Any]:
        return [picture for picture in (self.image, self.last_image) if picture is not None]

    @property
    def files(self) -> dict[str, Any]:
        """Those of the pictures and the video that are paths, by their names."""
        return {name: value for name, value in self if isinstance(value, str | Path) and name != "redo"}

    def check(self, model: ModelInfo) -> None:
        """Refuse what the model cannot take."""
        image, last_image, video = (item is not None for item in (self.image, self.last_image, self.video))
        name, transformer = model.name, model.transformer
        if image and video:
            raise InputError("give an image or a video to start from, not both")
        if self.redo is not None and not video:
            raise InputError("`redo` needs the `video` whose span is to be made again")
        if is_image_model(transformer):
            needs_last = transformer.get("pos_embed_seq_len") is not None
            if not image or (needs_last and not last_image):
                raise InputError(f"{name} is image-to-video: give it an image{' and a last image' * needs_last}")
            if not last_image or needs_last or transformer.get("image_dim") is None:
                return
        if last_image:
            raise InputError(f"{name} takes no last image: Wan2.1-FLF2V-14B and Wan2.2-I2V-A14B do")
        if not model.learned_conditioning and (video or (image and not model.index.get("expand_timesteps"))):
            others = "" if video else ", and so do Wan2.2-TI2V-5B and the 14B image-to-video models"
            raise InputError(
                f"{name} has not learned to take {'a video' if video else 'an image'}, and would jump at the seam. "
                f"An adapter trained with given_frames, as `mev-wan train` does by default, takes one{others}"
            )


@dataclass(frozen=True)
class Splice:
    """Where new frames go in a given clip. All numbers are frames of the whole take.

    Only `excerpt` is encoded and denoised: the new frames and some context on each side. The others are copied, so
    they stay exactly as they are, and the cost does not grow with the take.
    """

    video: Any
    settings: Sampling
    length: int  # of the clip
    new: range
    excerpt: range  # 4n+1 frames, which may end up to three past the take

    @classmethod
    def plan(cls, given: Given, timeline: Timeline | None, settings: Sampling, stride: int, trained: int) -> "Splice":
        """`trained` is the number of latent frames that the model was trained on."""
        total, fps = settings.num_frames, settings.fps
        name = given.video if isinstance(given.video, str | Path) else "the video"
        tiny = settings.replace(height=16, width=16)
        length = sum(1 for _ in _frames(given.video, range(total + SPARE_FRAMES + 1), tiny))
        if not length:
            raise InputError(f"{name}: it has no frames")
        if length > total + SPARE_FRAMES or (given.redo is None and length >= total):
            raise InputError(
                f"{name}: it is {'longer than' if length > total else 'as long as'} the timeline's {total / fps:.2f} "
                "s. A timeline covers the whole take, so list the clip's own events too"
                + ", or say which span to redo"
                * (length <= total + SPARE_FRAMES)
            )
        start, stop = length, total
        if given.redo is not None:
            first, last = _frames_to_redo(given.redo, timeline, settings)
            start = min(length, max(0, (first - 1) // stride * stride + 1))  # out to whole latent frames
            stop = math.ceil(last / stride) * stride + 1
            if stop + stride > length:  # no whole latent frame is left to lead into
                stop = total
            if first > length or (stop < total and length < total - SPARE_FRAMES):
                raise InputError(
                    f"{name}: it ends at {length / fps:.2f} s, and the timeline at {total / fps:.2f} s. "
                    "Extend it first, or redo a span that reaches its end"
                )
        free, sides = math.ceil((stop - start) / stride), max(1, (start > 0) + (stop < total))
        fits = (total - 1) // stride < trained
        context = trained if fits else min(trained // 2, max(trained // 4, (trained - free) // sides, 1))
        opening = start - 1 - stride * min(context - 1, (start - 1) // stride) if start else 0
        after = min(context, (min(length, total) - stop) // stride) if stop < total else 0
        end = opening + 1 + stride * (math.ceil((stop - 1 - opening) / stride) + after)
        return cls(given.video, settings, length, range(start, stop), range(opening, end))

    @property
    def leads_into_clip(self) -> bool:
        return self.new.stop < self.settings.num_frames

    def context(self) -> np.ndarray | None:
        """The excerpt's frames, up to its last given one, as uint8 [4n+1,H,W,3]."""
        wanted = range(self.excerpt.start, self.excerpt.stop if self.leads_into_clip else self.new.start)
        return np.stack(list(_frames(self.video, wanted, self.settings))) if wanted else None

    def whole_take(self, decoded: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The clip with the new frames in it, as pieces [1,H,W,3], from the decoded excerpt's pieces [t,H,W,3]."""
        made = (frame for piece in decoded for frame in piece)
        for part in (
            _frames(self.video, range(self.new.start), self.settings),
            islice(made, self.new.start - self.excerpt.start, self.new.stop - self.excerpt.start),
            _frames(self.video, range(self.new.stop, self.length if self.leads_into_clip else 0), self.settings),
        ):
            yield from (frame[None] for frame in part)


def _frames(video: Any, indices: range, settings: Sampling) -> Iterator[np.ndarray]:
    """Those of these frames that the clip has. A file is read at the model's rate; an array is taken to be at it."""
    size = settings.height, settings.width
    if not isinstance(video, str | Path):
        if not hasattr(video, "__getitem__"):
            raise InputError(f"a video is a path or uint8 [T,H,W,3], not a {type(video).__name__}")
        return (read_picture(frame, size) for frame in video[indices.start : indices.stop])
    media = find_media(Path(video).expanduser())
    times = ((index + 0.5) / settings.fps for index in indices)
    return frames_at(media, times, size) if indices else iter(())


def _frames_to_redo(redo: Any, timeline: Timeline | None, settings: Sampling) -> tuple[int, int]:
    """The first and the last frame whose centre is in the span."""
    events, duration = (timeline.events, timeline.duration) if timeline else ((), settings.num_frames / settings.fps)
    if isinstance(redo, int):
        if not 1 <= redo <= len(events):
            raise InputError(f"redo: there is no event {redo}; they count from 1, and there are {len(events)}")
        redo = events[redo - 1].start, events[redo - 1].end
    try:
        start, end = map(float, redo)
    except (TypeError, ValueError):
        raise InputError(f"redo is an event's number or (start, end) in seconds, not {redo!r}") from None
    rate = settings.num_frames / duration
    if not 0 <= start < min(end, duration) or end > duration + SPARE_FRAMES / rate:
        raise InputError(f"redo: {start:g}–{end:g} s is not a span inside the take, which lasts {duration:g} s")
    first = min(math.ceil(start * rate - 0.5), settings.num_frames - 1)
    return first, min(max(first, math.ceil(end * rate - 0.5) - 1), settings.num_frames - 1)
