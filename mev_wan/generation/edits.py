"""Editing a video by editing its timeline: which of its frames still fit the new timeline, and where they go."""

import math
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from mev_wan.files.content import hash_value
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.pieces import Kept, gaps, without
from mev_wan.models.sampling import Sampling
from mev_wan.timeline import Timeline

AROUND_KEYFRAME = 0.75  # seconds on each side, in which to reach a new picture and to leave it
LEAST_SPAN = 0.75  # seconds, for new frames to bridge a cut or a moved boundary
SPARE_FRAMES = 4  # each of the two videos is rounded by up to two


class Outline(BaseModel):
    """What a video shows, with hashes in the place of its texts and files. Times are its timeline's, before scaling."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    prompt: str
    look: str  # the size, the LoRAs on the whole video, and the references
    frames: PositiveInt
    events: list[tuple[str, float, float]]
    pictures: list[tuple[str, float]]

    @classmethod
    def of(
        cls, timeline: Timeline, sampling: Sampling, loras: tuple[StyleLora, ...], sources: Mapping[str, str]
    ) -> "Outline":
        """`sources` holds the hashes of the files, as a record's `made_from` does."""

        def key(*parts: Any) -> str:
            return hash_value(parts)[:12]

        events = []
        for event in timeline.events:
            lora = event.lora and StyleLora.parse(event.lora)
            style = lora and (sources.get(lora.path), lora.scale)
            events.append((key(event.caption, event.weight, style), event.start, event.end))
        pictures = [(sources.get(name), time) for name, time in (("image", 0), ("last_image", timeline.duration))]
        pictures += [(sources.get(keyframe.image), keyframe.time) for keyframe in timeline.keyframes]
        styles = [(sources.get(f"LoRA {n}"), lora.scale, lora.low_noise) for n, lora in enumerate(loras, 1)]
        references = [sources.get(file) for file in timeline.references]
        references += [content for name, content in sources.items() if name.startswith("reference ")]
        return cls(
            prompt=key(timeline.prompt),
            look=key(sampling.size, sampling.fps, styles, *references),
            frames=sampling.num_frames,
            events=events,
            pictures=sorted(((key(content), time) for content, time in pictures if content), key=lambda each: each[1]),
        )

    @property
    def duration(self) -> float:
        return max(end for _, _, end in self.events)

    def frame_at(self, seconds: float) -> int:
        """The first frame whose centre is at this time or later."""
        return math.ceil(seconds / self.duration * self.frames - 0.5)


def kept_frames(old: Outline, new: Outline) -> list[Kept]:
    """The frames of the `old` video that the `new` one can copy. They move with their events."""
    if abs(new.duration / old.duration * old.frames - new.frames) > SPARE_FRAMES * max(1, new.duration / old.duration):
        return []  # it plays at another speed
    spans, kept = list(_same_spans(old, new)), list[Kept]()
    for start, end, moved in spans:
        first, stop = old.frame_at(start - moved), old.frame_at(end - moved)
        # A run keeps to an end of the video that it touches, so the new frames take up the rounding.
        shift = new.frame_at((start + end) / 2) - old.frame_at((start + end) / 2 - moved)
        shift = -first if start == 0 else new.frames - stop if end == new.duration else shift
        stop = old.frames if (start, end) == (0, new.duration) else stop
        kept.append(Kept(max(first + shift, kept[-1].stop if kept else 0), min(stop + shift, new.frames), shift))
    kept = [run for run in kept if run.start < run.stop]

    least, reach = (round(seconds / new.duration * new.frames) for seconds in (LEAST_SPAN, AROUND_KEYFRAME))
    cuts = [range(run.stop, run.stop) for run, following in pairwise(kept) if run.stop == following.start]
    redone = [
        range(gap.start - more // 2, gap.stop + more - more // 2)
        for gap in (*gaps(kept, new.frames), *cuts)
        if (more := least - len(gap)) > 0 and gap.start > 0 and gap.stop < new.frames
    ]
    # A picture that is new, gone or moved counts where it is now, and where it was.
    before = [
        (key, time + moved)
        for key, time in old.pictures
        for start, end, moved in spans
        if start <= round(time + moved, 6) <= end
    ]
    changed = {(key, round(time, 6)) for key, time in before} ^ {(key, round(time, 6)) for key, time in new.pictures}
    return without(
        kept, [*redone, *(range(new.frame_at(time) - reach, new.frame_at(time) + reach + 1) for _, time in changed)]
    )


def _same_spans(old: Outline, new: Outline) -> Iterator[tuple[float, float, float]]:
    """Each span of the new timeline in which the same events play as in the old one, and how far it has moved."""
    matcher = SequenceMatcher(None, [key for key, *_ in old.events], [key for key, *_ in new.events], autojunk=False)
    partner = {j + n: i + n for i, j, size in matcher.get_matching_blocks() for n in range(size)}
    before, after = (np.array([span for _, *span in each.events]) for each in (old, new))
    moves, moved = {}, 0.0
    for index, other in partner.items():
        by_start, by_end = np.round(after[index] - before[other], 6)
        # An event whose start alone was dragged stays where it was. Otherwise its frames follow its start.
        moved = moves[index] = moved if by_end == moved else float(by_start)
    ends = (time + moves[index] for index, other in partner.items() for time in before[other])
    others = (
        time + moved
        for moved in {0.0, *moves.values()}
        for n, span in enumerate(before)
        if n not in partner.values()
        for time in span
    )
    edges = sorted(
        {min(max(round(time, 6), 0), new.duration) for time in (0, *after.flat, *ends, *others)} | {new.duration}
    )
    span, moved = None, 0.0
    for start, end in pairwise(edges):
        playing = _playing(after, (start + end) / 2)
        moved = next((moves[index] for index in reversed(playing) if index in moves), moved)
        then = (start + end) / 2 - moved
        if 0 <= then < old.duration and {partner.get(index) for index in playing} == {*_playing(before, then)}:
            if span is not None and span[1:] == (start, moved):
                start = span[0]
            elif span is not None:
                yield span
            span = start, end, moved
    if span is not None:
        yield span


def _playing(spans: np.ndarray, time: float) -> list[int]:
    return np.flatnonzero((spans[:, 0] <= time) & (time < spans[:, 1])).tolist()
