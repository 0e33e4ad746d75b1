"""The score stage: VBench-style scores for each event, and how well the global captions find their videos."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from mev_wan.annotation.captioning.labels import with_reviews
from mev_wan.annotation.marks import MODEL, by_model, makers, spans_of, with_event_labels, with_metadata_merged
from mev_wan.annotation.scoring.retrieval import JointEncoder, recall_at
from mev_wan.annotation.stage import Stage, list_failures, pack, unpack
from mev_wan.annotation.videos import Clip, annotated_span, even_times, event_clips, fitted_size
from mev_wan.data import Footage, Skipped, Take, write_annotations
from mev_wan.data.annotations.labels import SCORES, labels_of
from mev_wan.data.annotations.takes import PROMPT_KEYS
from mev_wan.evaluation.features import FrameEncoder
from mev_wan.evaluation.quality import quality_scores
from mev_wan.files.stored import write_stored
from mev_wan.timeline.frames import check_positive

FPS = 8
LONG_SIDE = 448  # pixels
RETRIEVAL_FRAMES = 8


class Recall(BaseModel):
    videos: int  # that have a caption of this length; chance at k is k over this
    in_pieces: int  # captions that were longer than the model's context
    text_to_video: dict[int, float]
    video_to_text: dict[int, float]


class Retrieval(BaseModel):
    format_version: Literal[1] = 1
    model: str
    captions: dict[str, Recall]


class Scored(NamedTuple):
    scores: list[dict[str, float]]
    kept: int  # events that came with scores of their own
    retrieval: Retrieval | None


def retrieval_path(out: Path) -> Path:
    return out.parent / f"{out.stem}.retrieval.json"


def score(
    takes: Sequence[Take],
    footage: Footage,
    out: Path,
    encoder: FrameEncoder,
    joint: JointEncoder | None,
    fps: float = FPS,
) -> Scored | None:
    """None on a rank that finished before the others."""
    check_positive(fps=fps)
    stage = Stage(
        out, "score", {"encoder": encoder.version, "size": encoder.size, "joint": joint and joint.version, "fps": fps}
    )
    stage.check(out, *([retrieval_path(out)] if joint else []))
    by_id = with_reviews(map(with_metadata_merged, takes), out)

    def measure(take: Take) -> dict[str, Any]:
        size = fitted_size(footage, take, LONG_SIDE)
        clips = event_clips(footage, take)
        found: dict[str, Any] = {"scores": [_scores(clips[index], fps, size, encoder) for index in _unscored(take)]}
        if joint and (captions := {length: text for length, text in take.prompts.items() if text}):
            start, end = (min(time, footage.seconds(take) or time) for time in annotated_span(take))
            frames = footage.read(take, even_times(start, end, RETRIEVAL_FRAMES), *size)
            vectors = pack([joint.video(frames), *map(joint.text, captions.values())])
            found["video"] = vectors[0]
            found["texts"] = dict(zip(captions, vectors[1:], strict=True))
            found["in_pieces"] = [length for length, text in captions.items() if joint.pieces(text)[1:]]
        return found

    def key(take: Take) -> object:
        return stage.file_key(*footage.media(take)), spans_of(take), _unscored(take), joint and take.prompts

    for model in filter(None, (encoder, joint)):
        model.load()
    if not (results := stage.run(by_id, measure, key)):
        return None
    faults, given = list(results.failed), []
    kept = sum(len(take.timeline.events) - len(_unscored(take)) for take in by_id.values())
    for id, found in results.done.items():
        for index, scores in zip(_unscored(by_id[id]), found["scores"], strict=True):
            if scores is None:
                start = by_id[id].timeline.events[index].start
                faults.append(Skipped(f"{id}, the event at {start:g} s", "the video ends before its second frame"))
            else:
                given.append(scores)
                maker = by_model(f"VBench-style, {encoder.model}")
                by_id[id] = with_event_labels(by_id[id], index, {SCORES: scores}, maker)
    list_failures(faults, len(results.done))

    stage.write(out, write_annotations, by_id.values())
    retrieval = Retrieval(model=joint.model, captions=_recalls(list(results.done.values()))) if joint else None
    if retrieval:
        stage.write(retrieval_path(out), write_stored, retrieval)
    return Scored(given, kept, retrieval)


def _unscored(take: Take) -> list[int]:
    """Scores that came with the file, such as MEV's own from VBench, are neither replaced nor mixed with ours."""
    return [
        index
        for index, (_, record) in enumerate(take.events_with_records)
        if not labels_of(record).scores or makers(record.fields).get(SCORES, "").startswith(MODEL)
    ]


def _scores(clip: Clip, fps: float, size: tuple[int, int], encoder: FrameEncoder) -> dict[str, float] | None:
    frames = clip.frames(fps, size)
    if len(opening := list(islice(frames, 2))) < 2:
        return None
    return {name: round(value, 5) for name, value in quality_scores(chain(opening, frames), encoder).items()}


def _recalls(results: list[dict[str, Any]]) -> dict[str, Recall]:
    recalls = {}
    for length in PROMPT_KEYS:
        if having := [found for found in results if length in found.get("texts", ())]:
            videos = unpack([found["video"] for found in having])
            texts = unpack([found["texts"][length] for found in having])
            recalls[length] = Recall(
                videos=len(having),
                in_pieces=sum(length in found["in_pieces"] for found in having),
                text_to_video=recall_at(texts, videos),
                video_to_text=recall_at(videos, texts),
            )
    return recalls
