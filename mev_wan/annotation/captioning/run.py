"""The caption stage: ask a model for the labels that no person has given, and write them with their review sheet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.annotation.answer_sheets import short_digest
from mev_wan.annotation.captioning import camera
from mev_wan.annotation.captioning.labels import (
    Label,
    all_labels,
    answered,
    cell_text,
    event_labels,
    video_labels,
    with_labels,
    with_reviews,
)
from mev_wan.annotation.captioning.questions import EVENT_PROMPT, VIDEO_PROMPT, EventLabels, VideoLabels
from mev_wan.annotation.captioning.review import sheet_rows, write_sheet
from mev_wan.annotation.marks import by_model, spans_of, with_metadata_merged
from mev_wan.annotation.stage import Results, Stage, list_failures, share
from mev_wan.annotation.videos import annotated_span, even_times, event_clips, fitted_size
from mev_wan.data import Footage, Skipped, Take, write_annotations, write_video
from mev_wan.data.annotations.labels import CAMERA
from mev_wan.errors import InputError, printable
from mev_wan.extras import require
from mev_wan.vlm import Answer, Question, VisionLanguageModel, ask_all, count_unanswered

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
    if any(label.is_replaceable for label in video_labels(take)):
        if footage.is_whole(take):
            question = Question(VIDEO_PROMPT, VideoLabels, footage.media(take)[0], VIDEO_FPS, *annotated_span(take))
        else:
            question = Question(VIDEO_PROMPT, VideoLabels, _joined(take, footage, stage), VIDEO_FPS)
        yield Request(take.id, video_labels(take), question)
    for labels, clip in zip(event_labels(take), event_clips(footage, take), strict=True):
        if any(label.is_replaceable for label in labels):
            question = Question(EVENT_PROMPT, EventLabels, clip.media, EVENT_FPS, clip.start, clip.end)
            yield Request(take.id, labels, question)


def _joined(take: Take, footage: Footage, stage: Stage) -> Path:
    """A model is shown one file, so the events' files are joined into a small one."""
    path = stage.folder / "joined" / f"{short_digest(stage.content_keys(footage.media(take)), spans_of(take))}.mp4"
    if not path.exists():
        start, end = annotated_span(take)
        times = even_times(start, end, min((end - start) * VIDEO_FPS, JOINED_FRAMES))
        write_video(path, footage.read(take, times, *fitted_size(footage, take, JOINED_SIDE)), VIDEO_FPS)
    return path


class Captioned(NamedTuple):
    takes: list[Take]
    answers: int
    checks: Counter[str]  # of the model's camera labels against the flow
    sheet_written: bool  # not if a person has been working in the one that is there


class Captioner:
    """People's labels are taken over from the last `out`, so that a rerun cannot undo a review."""

    def __init__(self, takes: Sequence[Take], footage: Footage, model: VisionLanguageModel, out: Path) -> None:
        self._footage, self._model, self._out = footage, model, out
        self._stage = Stage(out, "caption", {"model": model.name, "settings": model.settings()})
        self._stage.check(out)
        self._given = [with_metadata_merged(take) for take in takes]
        self._takes = with_reviews(self._given, out)

    def count_calls(self) -> int:
        requests, faults = self._requests(self._takes)
        list_failures(faults, len(self._takes) - len(faults))
        return count_unanswered(self._model, [request.question for request in requests], self._stage.answers)

    def run(self, sheet: Path, **limits: Any) -> Captioned | None:
        """`limits` are those of `ask_all`. None on a rank that finished before the others."""
        require("cv2", "annotate")
        if not (results := self._stage.gather(self._takes, self._work(share(self._takes), limits), self._key)):
            return None
        answers = sum(found["answers"] for found in results.done.values())
        failures = [Skipped(*failure) for found in results.done.values() for failure in found["failures"]]
        list_failures([*results.failed, *failures], answers if failures else len(results.done))

        labels = {
            id: [Label(span and tuple(span), *rest) for span, *rest in found["labels"]]  # JSON has no tuples
            for id, found in results.done.items()
        }
        labelled = (with_labels(take, labels.get(take.id, [])) for take in self._given)
        takes = list(with_reviews(labelled, self._out).values())  # afresh: a review may have come in meanwhile
        self._stage.write(self._out, write_annotations, takes)
        rows = sheet_rows(takes, {id: found["moves"] for id, found in results.done.items()})
        if free := self._stage.is_free(sheet):
            self._stage.write(sheet, write_sheet, rows)
        checks = Counter(str(row.check) for row in rows if row.check and row.label.field == CAMERA)
        return Captioned(takes, answers, checks, free)

    def _work(self, takes: dict[str, Take], limits: dict[str, Any]) -> Results:
        """The flow comes first, so that nothing is paid for a video that cannot be decoded."""
        flows = Stage(self._out, "flow").run_alone(takes, self._measure, self._flow_key)
        requests, faults = self._requests(flows.done)
        outcomes = ask_all(self._model, [request.question for request in requests], self._stage.answers, **limits)
        found = {id: {"moves": moves, "labels": [], "answers": 0, "failures": []} for id, moves in flows.done.items()}
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Answer):
                values = {name: cell_text(name, value) if name == CAMERA else value for name, value in outcome.value}
                found[request.take]["labels"] += answered(request.labels, values, by_model(self._model.name))
                found[request.take]["answers"] += 1
            else:
                found[request.take]["failures"].append((request.place, printable(outcome)))
        return Results(found, flows.failed + faults)

    def _requests(self, ids: Iterable[str]) -> tuple[list[Request], list[Skipped]]:
        requests, faults = [], []
        for id in ids:
            try:
                requests += list(requests_for(self._takes[id], self._footage, self._stage))
            except InputError as error:
                faults.append(Skipped(id, str(error)))
        return requests, faults

    def _measure(self, take: Take) -> list[camera.Moves | None]:
        size = fitted_size(self._footage, take, camera.LONG_SIDE)
        return [camera.camera_moves(clip.frames(camera.FPS, size)) for clip in event_clips(self._footage, take)]

    def _flow_key(self, take: Take) -> object:
        return self._stage.content_keys(self._footage.media(take)), spans_of(take)

    def _key(self, take: Take) -> object:
        return self._flow_key(take), [label.place for label in all_labels(take) if label.is_replaceable]
