"""The score stage: VBench-style scores for each event, and how well the global captions find their videos."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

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
from mev_wan.evaluation.quality import QUALITY_SCORES, quality_scores
from mev_wan.files.stored import write_stored
from mev_wan.timeline.frames import check_positive

FPS = 8
LONG_SIDE = 448  # pixels
RETRIEVAL_FRAMES = 8
_RECALL_HEADER = f"  Caption {'videos':>8}{'in pieces':>11}{'text to video':>21}{'video to text':>21}{'chance':>21}"


class Recall(BaseModel):
    videos: int  # that have a caption of this length; chance at k is k over this
    in_pieces: int  # captions that were longer than the model's context
    text_to_video: dict[int, float]
    video_to_text: dict[int, float]

    def __str__(self) -> str:
        """A row under `_RECALL_HEADER`."""
        chance = [min(1, rank / self.videos) for rank in self.text_to_video]
        columns = self.text_to_video.values(), self.video_to_text.values(), chance
        figures = "".join("   " + "".join(f"{100 * share:6.1f}" for share in column) for column in columns)
        return f"{self.videos:>8,}{self.in_pieces:>11,}{figures}"


class Retrieval(BaseModel):
    format_version: Literal[1] = 1
    model: str
    captions: dict[str, Recall]


def score(
    takes: Sequence[Take], footage: Footage, out: Path, encoder: FrameEncoder, joint: JointEncoder | None, fps: float
) -> list[str]:
    check_positive(fps=fps)
    settings = {"encoder": encoder.version, "size": encoder.size, "joint": joint and joint.version, "fps": fps}
    stage, recall_file = Stage(out, "score", settings), out.parent / f"{out.stem}.retrieval.json"
    stage.check(out, *([recall_file] if joint else []))
    by_id = with_reviews(map(with_metadata_merged, takes), out)

    def measure(take: Take) -> dict[str, Any]:
        size = fitted_size(footage, take, LONG_SIDE)
        clips = event_clips(footage, take)
        found: dict[str, Any] = {"scores": [_scores(clips[index], fps, size, encoder) for index in _unscored(take)]}
        if joint and (captions := {length: text for length, text in take.prompts.items() if text}):
            start, end = (min(time, footage.seconds(take) or time) for time in annotated_span(take))
            frames = footage.read(take, even_times(start, end, RETRIEVAL_FRAMES), *size)
            found["video"], *texts = pack([joint.video(frames), *map(joint.text, captions.values())])
            found["texts"] = dict(zip(captions, texts, strict=True))
            found["in_pieces"] = [length for length, text in captions.items() if joint.pieces(text)[1:]]
        return found

    def key(take: Take) -> object:
        return stage.file_key(*footage.media(take)), spans_of(take), _unscored(take), joint and take.prompts

    for model in filter(None, (encoder, joint)):
        model.load()
    if not (results := stage.run(by_id, measure, key)):
        return []
    faults, given, maker = list(results.failed), [], by_model(f"VBench-style, {encoder.model}")
    kept = sum(len(take.timeline.events) - len(_unscored(take)) for take in by_id.values())
    for id, found in results.done.items():
        for index, scores in zip(_unscored(by_id[id]), found["scores"], strict=True):
            if scores is None:
                start = by_id[id].timeline.events[index].start
                faults.append(Skipped(f"{id}, the event at {start:g} s", "the video ends before its second frame"))
            else:
                given.append(scores)
                by_id[id] = with_event_labels(by_id[id], index, {SCORES: scores}, maker)
    list_failures(faults, len(results.done))
    stage.write(out, write_annotations, by_id.values())

    lines = [f"{out}: scored {len(given):,} events; {kept:,} keep the scores that they came with"]
    for name in QUALITY_SCORES if given else ():
        values = [scores[name] for scores in given]
        lines.append(f"  {name:<24} mean {fmean(values):.3f}, from {min(values):.3f} to {max(values):.3f}")
    if joint:
        recalls = dict(_recalls(results.done.values()))
        stage.write(recall_file, write_stored, Retrieval(model=joint.model, captions=recalls))
        lines += ["", f"{recall_file}: recall at 1, 5 and 10, in per cent"]
        lines.append(_RECALL_HEADER if recalls else "  No video has a global caption")
        lines += [f"  {length:<8}{recall}" for length, recall in recalls.items()]
    return lines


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


def _recalls(results: Collection[dict[str, Any]]) -> Iterator[tuple[str, Recall]]:
    for length in PROMPT_KEYS:
        if having := [found for found in results if length in found.get("texts", ())]:
            videos = unpack([found["video"] for found in having])
            texts = unpack([found["texts"][length] for found in having])
            cut = sum(length in found["in_pieces"] for found in having)
            to_video, to_text = recall_at(texts, videos), recall_at(videos, texts)
            yield length, Recall(videos=len(having), in_pieces=cut, text_to_video=to_video, video_to_text=to_text)
