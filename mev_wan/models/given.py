"""What a video starts from: pictures, a clip to go on from, or a video with some spans to make again.

This reads and checks them, with no torch and no weights. `wan/conditioning.py` shows them to the transformer.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict

from mev_wan.data.video.media import find_media
from mev_wan.data.video.read import count_frames, frame_centres, frames_at
from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError
from mev_wan.files.layers import expanded
from mev_wan.models.pieces import Kept, in_latent_frames, without
from mev_wan.models.sampling import Sampling, is_image_model, is_vace
from mev_wan.models.settings import ModelInfo, Settings
from mev_wan.options import option
from mev_wan.timeline.events import Timeline, listed_references

SPARE_FRAMES = 2  # by which a video may differ from its timeline, whose length is rounded to 4n+1
VACE = "Wan-AI/Wan2.1-VACE-1.3B-Diffusers"
OTHERS_DO = f"{VACE} does, and so does a text-to-video model with an `adapter` of the default design, such as nano's"


def _read_redo(redo: Any) -> Any:
    """Text is an event's number, several such as "4,5", which stay text, or seconds such as "1.5-3"."""
    if isinstance(redo, str) and (span := re.fullmatch(r"\s*([\d.]+)\s*s?\s*[-–:]\s*([\d.]+)\s*s?\s*", redo)):
        redo = span.groups()
    if isinstance(redo, str) and re.fullmatch(r"\s*[0-9]{1,4}(\s*,\s*[0-9]{1,4})*\s*", redo):
        return re.sub(r"\s", "", redo) if "," in redo else int(redo)
    if redo is None or type(redo) is int:
        return redo
    with suppress(TypeError, ValueError):
        start, end = map(float, () if isinstance(redo, str) else redo)
        return start, end
    raise ValueError("must be an event's number, such as 2, several, such as 4,5, or seconds, such as 1.5-3")


class Given(BaseModel):
    """Pictures are paths, PIL images or arrays, and a video is a path or its frames."""

    model_config = ConfigDict(frozen=True)

    image: Any = option(None, "a picture to start from: a keyframe at time 0", "FILE")
    last_image: Any = option(None, "a picture to end on: a keyframe at the end", "FILE")
    reference: Annotated[list[Any] | None, BeforeValidator(listed_references)] = option(
        None, "a picture of a subject to keep the same, on VACE; may be repeated", "PICTURE"
    )
    video: Any = option(None, "a clip to go on from; the timeline covers it too", "FILE")
    redo: Annotated[int | tuple[float, float] | str | None, BeforeValidator(_read_redo)] = option(
        None, "make only these events, or these seconds, of the video again", "N|N,M|START-END"
    )
    kept: tuple[Kept, ...] | None = None  # after an edit: the video's frames that still fit the timeline

    @property
    def supplied(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    @property
    def files(self) -> dict[str, Any]:
        """Those of the pictures and the video that are paths, by their names."""
        return {name: value for name, value in self if isinstance(value, str | Path) and name != "redo"}

    def pictures(self, timeline: Timeline | None, frames: int) -> dict[int, Any]:
        """The timeline's keyframes, `image` and `last_image`, by the frame that shows each."""
        placed = [(0, self.image), (frames - 1, self.last_image)]
        if timeline is not None:
            placed += [(min(int(k.time / timeline.duration * frames), frames - 1), k.image) for k in timeline.keyframes]
        pictures: dict[int, Any] = {}
        for frame, picture in (each for each in placed if each[1] is not None):
            if frame in pictures:
                time = frame / frames * timeline.duration if timeline else 0
                raise InputError(f"two pictures fall on frame {frame}, at {time:.2f} s; move one, or leave it out")
            pictures[frame] = picture
        return dict(sorted(pictures.items()))

    def check(self, model: ModelInfo, settings: Settings, pictures: list[int], references: bool = False) -> None:
        """Refuse what the model cannot take. `pictures` are the frames that have one."""
        name, transformer, video = model.name, model.transformer, self.video is not None and self.kept != ()
        if self.image is not None and video and self.redo is None and self.kept is None:
            raise InputError("give an image or a video to start from, not both")
        if self.redo is not None and self.video is None:
            raise InputError("`redo` needs the `video` whose span is to be made again")
        later, frames = [frame for frame in pictures if frame > 0], settings.sampling.num_frames
        sparse = settings.method.self_attention != "dense" and model.sparse_attention
        if sparse and later and not is_image_model(transformer):
            fault = f"{sparse.upper()}, which has no place for a picture after the first frame"
            raise InputError(f'{name} was trained with {fault}: leave it out, or pass `self_attention="dense"`')
        if is_vace(transformer):
            return
        if references:
            raise InputError(f"{name} takes no references. {VACE} does")
        keyframes = "last image" if later == [frames - 1] else "keyframes in the middle of a video"
        loaded = "with this adapter, which did not learn that" if model.adapter else "when it has no adapter"
        if is_image_model(transformer):
            needs_last = transformer.get("pos_embed_seq_len") is not None
            if 0 not in pictures or (needs_last and frames - 1 not in later) or video:
                needs = f"an image{' and a last image' * needs_last}, and no video"
                raise InputError(f"{name} is image-to-video: give it {needs}. {VACE} takes any of them, or none")
            if later and (later != [frames - 1] or not (needs_last or transformer.get("image_dim") is None)):
                raise InputError(f"{name} takes no {keyframes}. {OTHERS_DO}")
        elif not model.learned.given_frames and (video or (0 in pictures and not model.index.get("expand_timesteps"))):
            raise InputError(f"{name} takes no {'video' if video else 'image'} to start from {loaded}. {OTHERS_DO}")
        elif later and not model.learned.keyframes:
            raise InputError(f"{name} takes no {keyframes} {loaded}. {OTHERS_DO}")

    def kept_frames(self, timeline: Timeline | None, sampling: Sampling, stride: int) -> list[Kept]:
        """The frames of the new video that are copied from `video`."""
        if self.video is None or self.kept == ():
            return []
        total, fps, name = sampling.num_frames, sampling.fps, self.files.get("video", "the video")
        most = max((run.stop - run.shift for run in self.kept), default=0) if self.kept else total + SPARE_FRAMES + 1
        if self.kept and "video" in self.files:  # the studio plans an edit of one video again at every keystroke
            length = count_frames(find_media(expanded(self.video)), fps)
        else:
            length = sum(1 for _ in self.frames(range(most), sampling.replace(height=16, width=16)))
        if not length:
            raise InputError(f"{name}: it has no frames")
        if self.kept is not None:
            if length < most - SPARE_FRAMES:
                raise InputError(f"{name}: it has {length} frames, and its record needs {most}")
            if any(not 0 <= a < b <= total or a < shift for a, b, shift in self.kept):
                raise InputError(f"the frames to keep of {name} do not fit a video of {total} frames")
            past_the_source = [range(length + shift, stop) for _, stop, shift in self.kept if length + shift < stop]
            kept = without(self.kept, past_the_source)
        elif length > total + SPARE_FRAMES or (self.redo is None and length >= total):
            fault = f"it is {'longer than' if length > total else 'as long as'} the timeline's {total / fps:.2f} s"
            hint = ", or say which span to `redo`" if length <= total + SPARE_FRAMES else ""
            raise InputError(
                f"{name}: {fault}. A timeline covers the whole video, so list the clip's own events too{hint}"
            )
        elif self.redo is None:
            return [Kept(0, length)]
        else:
            kept = [Kept(0, max(length, total) if length >= total - SPARE_FRAMES else length)]
        return in_latent_frames(without(kept, self._frames_to_redo(timeline, sampling)), total, stride)

    def frames(self, indices: range, sampling: Sampling) -> Iterator[np.ndarray]:
        """Those of these frames that `video` has. A file is read at the model's rate; an array is taken to be at it."""
        if not isinstance(self.video, str | Path):
            if not hasattr(self.video, "__getitem__"):
                raise InputError(f"a video is a path or uint8 [T,H,W,3], not a {type(self.video).__name__}")
            return (read_picture(frame, sampling.size) for frame in self.video[indices.start : indices.stop])
        times = frame_centres(indices, sampling.fps)
        return frames_at(find_media(expanded(self.video)), times, sampling.size) if indices else iter(())

    def _frames_to_redo(self, timeline: Timeline | None, sampling: Sampling) -> Iterator[range]:
        """The frames whose centres are in each span."""
        events, total = timeline.listed if timeline else (), sampling.num_frames
        duration, spans = timeline.duration if timeline else total / sampling.fps, []
        if isinstance(self.redo, tuple):
            spans.append(self.redo)
        for number in map(int, str(self.redo).split(",") if isinstance(self.redo, int | str) else ()):
            if not 1 <= number <= len(events):
                raise InputError(f"`redo`: there is no event {number}; they count from 1, and there are {len(events)}")
            spans.append((events[number - 1].start, events[number - 1].end))
        rate = total / duration
        for start, end in spans:
            if not 0 <= start < min(end, duration) or end > duration + SPARE_FRAMES / rate:
                raise InputError(
                    f"`redo`: {start:g}–{end:g} s is not a span inside the video, which lasts {duration:g} s"
                )
            first = min(math.ceil(start * rate - 0.5), total - 1)
            yield range(first, min(max(first + 1, math.ceil(end * rate - 0.5)), total))
