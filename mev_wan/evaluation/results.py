"""Judged videos, read from the official evaluator's files or from ours. Imports no torch."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from mev_wan.data.collector import collector_paused
from mev_wan.errors import InputError
from mev_wan.evaluation.documents import read_document, validated
from mev_wan.evaluation.names import Identity, prompt_key
from mev_wan.evaluation.result_files import FAILURES, RAW, SUFFIX, Provenance, SavedEvent, SavedFailure, SavedResult
from mev_wan.evaluation.scoring import Judgement, Scores
from mev_wan.progress import track
from mev_wan.timeline.fields import located

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """An event as it was asked for. The official files keep only its `start` and `end`."""

    caption: str
    start: float  # as a fraction of the video
    end: float
    duration: float | None = None  # annotated seconds
    attributes: Mapping[str, bool] = field(default_factory=dict, hash=False)  # such as has_animal

    @property
    def share(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class VideoResult:
    """Has a `judgement` or a `failure`, never both."""

    video: Path  # where it was found, if it was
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

    @property
    def prompt_key(self) -> str:
        return prompt_key(self.uuid, self.event_range, self.variant_id)

    @property
    def scores(self) -> Scores | None:
        """Always worked out from the answer."""
        return self.judgement.scores if self.judgement else None


def read_results(source: str | Path) -> list[VideoResult]:
    """One result file, or all under a folder followed by the videos that its `failures.json` lists."""
    source = Path(source)
    if not source.is_dir():
        return [read_result(source)]
    files = sorted(file for file in source.rglob(f"*{SUFFIX}") if not hidden(file, source))
    with collector_paused():
        judged = [read_result(file) for file in track(files, "Reading results", delay=2, leave=False)]
    firsts: dict[tuple[str, int], Path] = {}
    for file, result in zip(files, judged, strict=True):
        other = firsts.setdefault((result.prompt_key, result.seed), file)
        if other.parent != file.parent:
            raise InputError(f"{other} and {file} are for the same prompt and seed; give one method's results")
        if other != file:  # the official evaluator counts both
            logger.warning("%s and %s are for the same prompt and seed, and both count", other, file.name)
    answered = {result.video_path for result in judged}  # the official evaluator leaves old failures behind
    failed = {
        failure.video_path: failure
        for failure in _failures(source)
        if failure.video_path not in answered and (failure.prompt_key, failure.seed) not in firsts
    }
    if not judged and not failed:
        raise InputError(f"{source}: holds no *{SUFFIX} file")
    return [*judged, *failed.values()]


def read_result(file: Path) -> VideoResult:
    with located(file):
        return from_saved(validated(SavedResult, read_document(file)), file.parent)


def from_saved(saved: SavedFailure, folder: Path) -> VideoResult:
    named = Identity.from_stem(PureWindowsPath(saved.video_path).stem)  # splits at either kind of slash
    count = saved.event_count
    spans = [(region.start_ratio, region.end_ratio) for region in saved.normalized_duration_assignment]
    spans = spans or [(index / count, (index + 1) / count) for index in range(count)]
    events = zip(saved.events or [SavedEvent()] * count, spans, strict=True)
    judgement = Judgement.from_answer(saved.gemini_response, count) if isinstance(saved, SavedResult) else None
    return VideoResult(
        video=_find_video(saved, folder),
        uuid=saved.uuid,
        event_range=saved.event_range or (named.event_range if named else f"e1-e{count}"),
        variant_id=(named.variant_id if named else 0) if saved.prompt_variant_id is None else saved.prompt_variant_id,
        variant_name=saved.prompt_variant_name or (named.variant_name if named else ""),
        seed=saved.seed,
        prompt=saved.global_caption,
        events=tuple(Target(event.caption, *span, event.duration, event.attributes) for event, span in events),
        judgement=judgement,
        failure=None if judgement else saved.error or "no cause was recorded",
        provenance=saved.provenance,
        video_path=saved.video_path,
    )


def hidden(file: Path, root: Path) -> bool:
    """A killed writer's scratch, or what macOS leaves in an archive."""
    return any(part.startswith(".") for part in file.relative_to(root).parts)


def _failures(source: Path) -> Iterator[VideoResult]:
    pattern = FAILURES.replace(".", "*.")  # the official shards each write their own
    beside = source.resolve().parent.glob(pattern) if source.resolve().name == RAW else ()
    for file in sorted([*beside, *(file for file in source.rglob(pattern) if not hidden(file, source))]):
        with located(file):
            entries: Any = read_document(file)
            if not isinstance(entries, list):
                raise InputError("expected a list of failures")
            for number, entry in enumerate(entries, 1):
                with located(f"failure {number}"):
                    yield from_saved(validated(SavedFailure, entry), file.parent)


def _find_video(saved: SavedFailure, folder: Path) -> Path:
    """An official path is relative to wherever the evaluator ran: here, or most likely above the results."""
    folder = folder.resolve()
    near = [os.path.normpath(folder / saved.video_from_here)] if saved.video_from_here else []
    places = chain(near, [saved.video_path], (str(base / saved.video_path) for base in folder.parents))
    return Path(next(filter(os.path.isfile, places), saved.video_path))
