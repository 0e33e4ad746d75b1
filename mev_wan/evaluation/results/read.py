"""Judged videos, read from the official evaluator's files or from ours. Imports no torch."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PureWindowsPath

from mev_wan.data.video.media import visible_files
from mev_wan.errors import InputError, located
from mev_wan.evaluation.protocol.documents import read_document, validated
from mev_wan.evaluation.protocol.prompts import Asked, Target
from mev_wan.evaluation.protocol.records import SUFFIX, Identity, prompt_key
from mev_wan.evaluation.protocol.scoring import Judgement, Scores
from mev_wan.evaluation.results.schema import FAILURES, RAW, Provenance, SavedEvent, SavedFailure, SavedResult
from mev_wan.files.content import hash_file
from mev_wan.progress import track

UNFINISHED = "the evaluation has not finished; run it again"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VideoResult:
    """Has a `judgement` or a `failure`, never both."""

    video: Path  # where it is now; `video_path` if it cannot be found
    uuid: str
    event_range: str
    variant_id: int
    variant_name: str
    seed: int
    prompt: str  # the global prompt
    events: tuple[Target, ...]
    judgement: Judgement | None = None
    failure: str | None = None
    provenance: Provenance | None = None
    video_path: str = ""  # as the result's file spells it
    video_hash: str | None = None  # when it was judged
    seen_in_training: bool = False
    timed: bool = True  # False if the file gives no spans; the events then have equal shares

    @property
    def prompt_key(self) -> str:
        return prompt_key(self.uuid, self.event_range, self.variant_id)

    @property
    def story(self) -> str:
        """Names a prompt's events across seeds and wordings."""
        return f"{self.uuid}_{self.event_range}"

    @property
    def has_captions(self) -> bool:
        return any(event.caption for event in self.events)

    @property
    def asked(self) -> Asked:
        return Asked(self.prompt, self.events, self.timed)

    @property
    def scores(self) -> Scores | None:
        """Computed from the answer, and never read from the file's `metrics`."""
        return self.judgement.scores if self.judgement else None


def read_results(source: str | Path) -> list[VideoResult]:
    """One result file, or all under a folder followed by the videos that its `failures.json` lists."""
    source = Path(source)
    if not source.is_dir():
        return [read_result(source)]
    files = visible_files(source, f"*{SUFFIX}")
    judged = [read_result(file) for file in track(files, "Reading results", delay=2, leave=False)]
    firsts: dict[tuple[str, int], Path] = {}
    for file, result in zip(files, judged, strict=True):
        other = firsts.setdefault((result.prompt_key, result.seed), file)
        if other.parent != file.parent:
            raise InputError(f"{other} and {file} are for the same prompt and seed; give one method's results")
        if other != file:  # the official evaluator counts both
            logger.warning("%s and %s are for the same prompt and seed, and both count", other, file.name)
    failures = list(_failures(source))
    # After a stopped run, drop the earlier results whose prompt or judge that run was going to replace.
    asked = {(one.prompt_key, one.seed): _question(one) for one in failures if one.failure == UNFINISHED}
    judged = [one for one in judged if asked.get((one.prompt_key, one.seed)) in (None, _question(one))]
    # The official evaluator leaves old failures behind.
    answered = {name for one in judged for name in (one.video_path, (one.prompt_key, one.seed))}
    failed = {
        one.video_path: one for one in failures if answered.isdisjoint([one.video_path, (one.prompt_key, one.seed)])
    }
    if not judged and not failed:
        raise InputError(f"{source}: holds no *{SUFFIX} file")
    return [*judged, *failed.values()]


def read_result(file: Path) -> VideoResult:
    with located(file):
        return from_saved(validated(SavedResult, read_document(file)), file.parent)


def from_saved(saved: SavedFailure, folder: Path) -> VideoResult:
    count, stem = saved.event_count, PureWindowsPath(saved.video_path).stem  # splits at either kind of slash
    fallback = Identity.from_stem(stem) or Identity(saved.uuid, f"e1-e{count}", 0, "", saved.seed)
    spans = [(region.start_ratio, region.end_ratio) for region in saved.normalized_duration_assignment]
    spans = spans or [(index / count, (index + 1) / count) for index in range(count)]
    events = zip(saved.events or [SavedEvent()] * count, spans, strict=True)
    judgement = Judgement.from_answer(saved.gemini_response, count) if isinstance(saved, SavedResult) else None
    return VideoResult(
        video=_find_video(saved, folder),
        uuid=saved.uuid,
        event_range=saved.event_range or fallback.event_range,
        variant_id=fallback.prompt_variant_id if saved.prompt_variant_id is None else saved.prompt_variant_id,
        variant_name=saved.prompt_variant_name or fallback.prompt_variant_name,
        seed=saved.seed,
        prompt=saved.global_caption,
        events=tuple(Target(event.caption, *span, event.duration, event.attributes) for event, span in events),
        judgement=judgement,
        failure=None if judgement else saved.error or "no cause was recorded",
        provenance=saved.provenance,
        video_path=saved.video_path,
        video_hash=saved.video_hash,
        seen_in_training=saved.seen_in_training,
        timed=bool(saved.normalized_duration_assignment),
    )


def check_judged_videos(results: Iterable[VideoResult]) -> None:
    check_unchanged({result.video: result.video_hash for result in results if result.judgement}, "`mev-wan evaluate`")


def check_unchanged(hashes: Mapping[Path, str | None], command: str) -> None:
    """Refuse scores of videos that have been replaced. A video that is gone, or has no recorded hash, passes."""
    for video, recorded in track(hashes.items(), "Checking videos", delay=2, leave=False):
        if recorded and video.is_file() and hash_file(video) != recorded:
            raise InputError(f"{video}: has changed since {command} read it, so its scores are stale; run that again")


def _question(result: VideoResult) -> tuple[object, ...]:
    return result.prompt, result.events, result.provenance and result.provenance.judge


def _failures(source: Path) -> Iterator[VideoResult]:
    pattern = FAILURES.replace(".", "*.")  # the official shards each write their own
    beside = source.resolve().parent.glob(pattern) if source.resolve().name == RAW else ()
    for file in sorted([*beside, *visible_files(source, pattern)]):
        with located(file):
            if not isinstance(entries := read_document(file), list):
                raise InputError("expected a list of failures")
            for number, entry in enumerate(entries, 1):
                with located(f"failure {number}"):
                    yield from_saved(validated(SavedFailure, entry), file.parent)


def _find_video(saved: SavedFailure, folder: Path) -> Path:
    """An official path is relative to where the evaluator ran, so try this folder and those above the results."""
    folder = folder.resolve()
    near = [os.path.normpath(folder / saved.video_from_here)] if saved.video_from_here else []
    places = chain(near, [saved.video_path], (str(base / saved.video_path) for base in folder.parents))
    return Path(next(filter(os.path.isfile, places), saved.video_path))
