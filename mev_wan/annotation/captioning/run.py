"""The caption stage: ask a model for the labels that no person has given, and write them with their review sheet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.annotation.answer_sheets import short_digest
from mev_wan.annotation.captioning import camera
from mev_wan.annotation.captioning.labels import Label, all_labels, answered, label_groups, with_labels, with_reviews
from mev_wan.annotation.captioning.questions import EVENT_PROMPT, VIDEO_PROMPT, EventLabels, VideoLabels
from mev_wan.annotation.captioning.review import sheet_rows, write_sheet
from mev_wan.annotation.marks import by_model, spans_of, with_metadata_merged
from mev_wan.annotation.stage import Results, Stage, list_failures, share
from mev_wan.annotation.videos import annotated_span, even_times, event_clips, fitted_size
from mev_wan.data import Footage, Skipped, Take, write_annotations, write_video
from mev_wan.data.annotations.labels import CAMERA
from mev_wan.data.annotations.takes import skipping
from mev_wan.errors import printable
from mev_wan.extras import require
from mev_wan.vlm import Answer, Question, VisionLanguageModel, ask_all, count_unanswered

VIDEO_FPS, EVENT_FPS = 2, 4
JOINED_SIDE, JOINED_FRAMES = 640, 256  # at most, in the copy of a take that is stored as one file for each event


class Request(NamedTuple):
    take: str
    place: str
    labels: list[Label]
    question: Question


def caption(
    takes: Sequence[Take],
    footage: Footage,
    model: VisionLanguageModel,
    out: Path,
    sheet: Path,
    dry_run: bool,
    **pace: Any,
) -> list[str]:
    """People's labels are taken over from the last `out`, so that a rerun cannot undo a review."""
    stage = Stage(out, "caption", {"model": model.name, "settings": model.settings()})
    stage.check(out)
    takes = [with_metadata_merged(take) for take in takes]
    by_id = with_reviews(takes, out)
    if dry_run:
        requests, faults = _requests(by_id.values(), footage, stage)
        list_failures(faults, len(by_id) - len(faults))
        return [f"Would make {count_unanswered(model, [one.question for one in requests], stage.answers):,} calls"]

    def flow_key(take: Take) -> object:
        return stage.file_key(*footage.media(take)), spans_of(take)

    def key(take: Take) -> object:
        return flow_key(take), [label.place for label in all_labels(take) if label.is_replaceable]

    # The flow comes first, so that nothing is paid for a video that cannot be decoded.
    require("cv2", "annotate")
    flows = Stage(out, "flow").run_alone(share(by_id), partial(_camera_moves, footage), flow_key)
    requests, faults = _requests(map(by_id.__getitem__, flows.done), footage, stage)
    outcomes = ask_all(model, [request.question for request in requests], stage.answers, **pace)
    own = {id: {"moves": moves, "labels": [], "answers": 0, "failures": []} for id, moves in flows.done.items()}
    for request, outcome in zip(requests, outcomes, strict=True):
        if isinstance(outcome, Answer):
            own[request.take]["labels"] += answered(request.labels, outcome.value, by_model(model.name))
            own[request.take]["answers"] += 1
        else:
            own[request.take]["failures"].append((request.place, printable(outcome)))
    if not (results := stage.gather(by_id, Results(own, flows.failed + faults), key)):
        return []
    answers = sum(found["answers"] for found in results.done.values())
    failures = [Skipped(*failure) for found in results.done.values() for failure in found["failures"]]
    list_failures([*results.failed, *failures], answers if failures else len(results.done))

    labelled = (with_labels(take, _labels(results.done.get(take.id, {}))) for take in takes)
    takes = list(with_reviews(labelled, out).values())  # afresh: a review may have come in meanwhile
    stage.write(out, write_annotations, takes)
    lines = [f"{out}: {len(takes):,} takes, model-labelled from {answers:,} answers"]
    rows = sheet_rows(takes, {id: found["moves"] for id, found in results.done.items()})
    if checks := Counter(row.check for row in rows if row.check and row.label.field == CAMERA):
        lines.append("Camera labels against optical flow: " + ", ".join(f"{name} {n:,}" for name, n in checks.items()))
    if stage.is_free(sheet):
        stage.write(sheet, write_sheet, rows)
    else:
        lines.append(f"{sheet} has been edited, and is left as it is; `sheet` names a fresh one")
    return [*lines, f"Correct {sheet}, then run: mev-wan dataset review {out} {sheet}"]


def _labels(result: dict[str, Any]) -> list[Label]:
    return [Label(span and tuple(span), *rest) for span, *rest in result.get("labels", ())]  # JSON has no tuples


def _camera_moves(footage: Footage, take: Take) -> list[camera.Moves | None]:
    size = fitted_size(footage, take, camera.LONG_SIDE)
    return [camera.camera_moves(clip.frames(camera.FPS, size)) for clip in event_clips(footage, take)]


def _requests(takes: Iterable[Take], footage: Footage, stage: Stage) -> tuple[list[Request], list[Skipped]]:
    """One for each video and each event that has a label which a model may write."""
    requests, faults = [], list[Skipped]()
    for take in takes:
        with skipping(take.id, faults):
            clips, (whole, *each) = event_clips(footage, take), label_groups(take)
            if any(label.is_replaceable for label in whole):
                if footage.is_whole(take):
                    question = Question(VIDEO_PROMPT, VideoLabels, clips[0].media, VIDEO_FPS, *annotated_span(take))
                else:
                    question = Question(VIDEO_PROMPT, VideoLabels, _joined(take, footage, stage), VIDEO_FPS)
                requests.append(Request(take.id, f"{take.id}, as a whole", whole, question))
            for event, labels, clip in zip(take.timeline.events, each, clips, strict=True):
                if any(label.is_replaceable for label in labels):
                    question = Question(EVENT_PROMPT, EventLabels, clip.media, EVENT_FPS, clip.start, clip.end)
                    requests.append(Request(take.id, f"{take.id}, the event at {event.start:g} s", labels, question))
    return requests, faults


def _joined(take: Take, footage: Footage, stage: Stage) -> Path:
    """A model is shown one file, so the events' files are joined into a small one."""
    path = stage.folder / "joined" / f"{short_digest(stage.file_key(*footage.media(take)), spans_of(take))}.mp4"
    if not path.exists():
        start, end = annotated_span(take)
        times = even_times(start, end, min((end - start) * VIDEO_FPS, JOINED_FRAMES))
        write_video(path, footage.read(take, times, *fitted_size(footage, take, JOINED_SIDE)), VIDEO_FPS)
    return path
