"""The questions that a take still needs, and the labels that each would fill."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mev_wan.annotation.answer_sheets import short_digest
from mev_wan.annotation.captioning.labels import Label, event_labels, video_labels
from mev_wan.annotation.captioning.questions import EVENT_PROMPT, VIDEO_PROMPT, EventLabels, VideoLabels
from mev_wan.annotation.clips import annotated_span, even_times, event_clips, fitted_size
from mev_wan.annotation.marks import spans_of
from mev_wan.annotation.stage import Stage
from mev_wan.data import Footage, Take, write_video
from mev_wan.vlm import Question

VIDEO_FPS, EVENT_FPS = 2, 4
JOINED_SIDE, JOINED_FRAMES = 640, 256  # at most, in the copy of a take that is stored as one file for each event


class Request(NamedTuple):
    take: str
    labels: list[Label]
    question: Question

    @property
    def place(self) -> str:
        span = self.labels[0].span
        return f"{self.take}, the event at {span[0]:g} s" if span else f"{self.take}, as a whole"


def requests_for(take: Take, footage: Footage, stage: Stage) -> Iterator[Request]:
    if any(label.is_open for label in video_labels(take)):
        if footage.is_whole(take):
            question = Question(VIDEO_PROMPT, VideoLabels, footage.media(take)[0], VIDEO_FPS, *annotated_span(take))
        else:
            question = Question(VIDEO_PROMPT, VideoLabels, _joined(take, footage, stage), VIDEO_FPS)
        yield Request(take.id, video_labels(take), question)
    for labels, clip in zip(event_labels(take), event_clips(footage, take), strict=True):
        if any(label.is_open for label in labels):
            question = Question(EVENT_PROMPT, EventLabels, clip.media, EVENT_FPS, clip.start, clip.end)
            yield Request(take.id, labels, question)


def _joined(take: Take, footage: Footage, stage: Stage) -> Path:
    """A model is shown one file, so the events' files are joined into a small one."""
    path = stage.folder / "joined" / f"{short_digest(stage.digests(footage.media(take)), spans_of(take))}.mp4"
    if not path.exists():
        start, end = annotated_span(take)
        times = even_times(start, end, min((end - start) * VIDEO_FPS, JOINED_FRAMES))
        write_video(path, footage.read(take, times, *fitted_size(footage, take, JOINED_SIDE)), VIDEO_FPS)
    return path
