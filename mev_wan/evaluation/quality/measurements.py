"""Measuring the quality of many videos and their events, and the files that hold it: `quality.json`, `vbench.json`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.features import FrameEncoder
from mev_wan.evaluation.playback import Playback
from mev_wan.evaluation.protocol.documents import relative_name
from mev_wan.evaluation.protocol.prompts import Asked
from mev_wan.evaluation.quality import stretch_scores
from mev_wan.evaluation.results.read import check_unchanged
from mev_wan.files.content import hash_file
from mev_wan.files.spreadsheet import write_table
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track

QUALITY, VBENCH = "quality.json", "vbench.json"

logger = logging.getLogger(__name__)


class MeasuredEvent(BaseModel):
    caption: str
    start: float  # seconds
    end: float
    scores: dict[str, FiniteFloat] = {}  # none where it has too few frames


class MeasuredVideo(BaseModel):
    video: str  # relative to the folder of the file that holds this
    video_hash: str | None = None
    fps: float
    scores: dict[str, FiniteFloat] = {}
    events: list[MeasuredEvent] = []


class Measurements(BaseModel):
    format_version: Literal[1] = 1
    settings: dict[str, Any]
    videos: list[MeasuredVideo] = []
    failed: list[str] = []  # each names a video and the cause

    def means(self) -> dict[str, tuple[float | None, float | None]]:
        """For each score, the mean over videos and the mean over events."""
        levels = [video.scores for video in self.videos], [e.scores for video in self.videos for e in video.events]
        names = dict.fromkeys(name for level in levels for scores in level for name in scores)
        return {name: (_mean(levels[0], name), _mean(levels[1], name)) for name in names}

    def save(self, file: Path) -> None:
        """With a `.csv` beside it, in which a row with no `event` is the whole video's."""
        names, rows = list(self.means()), list[Sequence[object]]()
        for video in self.videos:
            rows.append((video.video, None, None, None, None, *map(video.scores.get, names)))
            for number, event in enumerate(video.events, 1):
                rows.append((video.video, number, event.caption, event.start, event.end, *map(event.scores.get, names)))
        write_table(file.with_suffix(".csv"), ("video", "event", "caption", "start", "end", *names), rows)
        write_stored(file, self)


def saved_scores(results: Path, videos: Sequence[Path]) -> tuple[dict[Path, dict[str, float]], dict[str, object]]:
    """The scores of `videos` in any such file in the folder `results` or one level below, and `quality`'s options."""
    files = [file for name in (QUALITY, VBENCH) for at in (name, f"[!.]*/{name}") for file in sorted(results.glob(at))]
    wanted = {video.resolve(): video for video in videos} if files else {}
    found: dict[Path, dict[str, float]] = {}
    options: dict[str, object] = {}
    for file in files:
        measured = read_stored(file, Measurements)
        saved = {wanted[at]: one for one in measured.videos if (at := (file.parent / one.video).resolve()) in wanted}
        check_unchanged({video: one.video_hash for video, one in saved.items()}, f"`mev-wan {file.stem}`")
        if not saved:
            logger.warning("%s is left out, as it is for none of the judged videos", file)
        elif file.name == QUALITY:
            options = {name: measured.settings.get(name) for name in ("encoder", "size")}
            options["fps"] = sorted({round(one.fps, 1) for one in saved.values()})
        for video, one in saved.items():
            found.setdefault(video, {}).update(one.scores)
    return found, options


def _mean(level: list[dict[str, float]], name: str) -> float | None:
    values = [scores[name] for scores in level if name in scores]
    return fmean(values) if values else None


def measure_videos(
    videos: Mapping[Path, Asked], encoder: FrameEncoder, out: Path, fps: float | None = None
) -> Measurements:
    """At each video's own rate, or at `fps`. Paths are relative to `out`, and a video that fails is listed."""
    encoder.load()
    measured = Measurements(settings={"encoder": encoder.version, "size": encoder.size, "fps": fps})
    for video, asked in track(videos.items(), "Measuring quality"):
        try:
            playback = Playback.open(video, fps)
            stretches = [playback.stretch(event.start, event.end) for event in asked.events]
            whole, *parts = stretch_scores(playback.frames(), encoder, [(0, None), *stretches])
            if whole is None:
                raise InputError(f"{video}: has one frame, and the scores compare frames")
        except InputError as error:
            measured.failed.append(printable(error))
            continue
        measured.videos.append(entry := blank_entry(playback, asked, out))
        entry.scores = whole
        for event, scores in zip(entry.events, parts, strict=True):
            event.scores = scores or {}
    return measured


def blank_entry(playback: Playback, asked: Asked, out: Path) -> MeasuredVideo:
    """A video's entry, with no scores yet."""
    seconds = playback.seconds
    events = [
        MeasuredEvent(caption=event.caption, start=round(event.start * seconds, 4), end=round(event.end * seconds, 4))
        for event in asked.events
    ]
    name = relative_name(playback.path, out)
    return MeasuredVideo(video=name, video_hash=hash_file(playback.path), fps=playback.fps, events=events)
