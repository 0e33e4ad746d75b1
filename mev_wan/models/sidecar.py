"""The files beside a video: a record from which it can be made again, and its events as subtitles."""

import json
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal
from zlib import crc32

import numpy as np
from pydantic import BaseModel, ConfigDict

from mev_wan.atomic import atomic_path
from mev_wan.data.subtitles import is_as_written, webvtt
from mev_wan.data.video_writer import encode_video
from mev_wan.errors import InputError
from mev_wan.models.jobs import Job
from mev_wan.models.sampling import Sampling
from mev_wan.models.setup import Setup
from mev_wan.stored import read_stored, write_stored
from mev_wan.timeline.documents import load_json
from mev_wan.timeline.fields import located
from mev_wan.timeline.files import MAX_LINES_BYTES, SIDECAR_KEY


class CutShort(BaseModel):
    """A text of which the encoder read only the start."""

    what: str  # "event 2", "the prompt", "the negative prompt" or "the flat prompt"
    tokens: int
    read: int


class Sidecar(Setup):
    model_config = ConfigDict(frozen=True, extra="allow")

    format_version: Literal[1] = 1
    mev_wan_version: str
    timeline: dict[str, Any]  # as it was given; the video shows it scaled to fill the frames
    settings: Sampling
    seed: int
    negative_prompt: str = ""
    method: dict[str, Any]
    cut_short: list[CutShort]
    checksum: str = ""  # a record that has been edited or renamed is the user's, and is never replaced

    @classmethod
    def of(cls, job: Job, method: dict[str, Any], cut_short: Sequence[CutShort] = ()) -> "Sidecar":
        if taken := sorted(job.extra.keys() & cls.model_fields.keys()):
            raise ValueError(f"{taken[0]} is one of the sidecar's own keys")
        request = job.request._asdict() | {"timeline": job.request.timeline.to_dict()}
        made = {SIDECAR_KEY: version("mev-wan"), "method": method, "cut_short": cut_short}
        sidecar = cls.model_validate({**dict(job.setup), **request, **made, **job.extra})
        return sidecar.model_copy(update={"checksum": _checksum(job.target, json.loads(sidecar.model_dump_json()))})

    @property
    def setup(self) -> Setup:
        return Setup(**{key: getattr(self, key) for key in Setup.model_fields})

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `Planner.job` that ask for this video again."""
        return dict(self.settings) | {
            "seed": self.seed,
            "negative_prompt": self.negative_prompt,
            "extra": self.model_extra,
        }

    def differs_from(self, job: Job) -> str | None:
        """The first thing asked for that is not as it was for this video."""
        asked = Sidecar.of(job, self.method, self.cut_short)
        return next(
            (key for key, value in asked if key not in (SIDECAR_KEY, "checksum") and getattr(self, key, None) != value),
            None,
        )


def read_sidecar(path: Path, max_bytes: int = MAX_LINES_BYTES) -> Sidecar | None:
    """None if the file is anything else."""
    return read_stored(path, Sidecar) if SIDECAR_KEY in _document(path, max_bytes) else None


def sidecar_path(video: Path) -> Path:
    return _beside(video, ".json", lambda path: (record := _document(path)).get("checksum") == _checksum(video, record))


def subtitles_path(video: Path) -> Path:
    return _beside(video, ".vtt", _is_our_subtitles)


def still_to_make(jobs: Sequence[Job], overwrite: bool = False, resume: bool = False) -> list[Job]:
    """`resume` leaves out each video that was made as it is now asked for. `overwrite` allows replacing any other."""
    left = []
    for job in jobs:
        record, _ = sidecar_path(job.target), subtitles_path(job.target)
        if job.target.is_dir():
            raise InputError(f"{job.target}: it is a folder")
        if job.target.exists():
            fault = "it exists; pass --overwrite to replace it, or --resume to keep what is done"
            if resume:
                sidecar = read_sidecar(record)
                if sidecar and not (key := sidecar.differs_from(job)):
                    continue
                cause = f"its {key} is not what is asked for now" if sidecar else "no record says how it was made"
                fault = f"{cause}; add --overwrite to replace it"
            if not overwrite:
                raise InputError(f"{job.target}: {fault}")
        left.append(job)
    return left


def write_outputs(job: Job, pieces: Iterable[np.ndarray], sidecar: Sidecar) -> None:
    """The video takes its name last, so one that exists is whole and has its own record and subtitles."""
    timeline, settings = job.request.timeline, job.request.settings
    events = timeline.scaled_to(settings.num_frames / settings.fps).events
    with atomic_path(job.target, durable=True) as draft:
        with located(job.target):
            encode_video(draft, pieces, settings.fps, subtitles=events)
        record, subtitles = sidecar_path(job.target), subtitles_path(job.target)
        with atomic_path(record) as record_draft, atomic_path(subtitles, durable=True) as subtitles_draft:
            write_stored(record_draft, sidecar)
            subtitles_draft.write_text(webvtt(events), encoding="utf-8")
            job.target.unlink(missing_ok=True)


def _beside(video: Path, suffix: str, is_ours: Callable[[Path], bool]) -> Path:
    """NAME.json, or NAME.mp4.json where the first is the user's: the timeline itself, as often as not."""
    names = video.with_suffix(suffix), video.with_name(video.name + suffix)
    for path in (*filter(is_ours, names), *(name for name in names if not name.exists() and not name.is_symlink())):
        return path
    raise InputError(f"{video}: {names[0].name} and {names[1].name} are both your own files; choose another name")


def _document(path: Path, max_bytes: int = MAX_LINES_BYTES) -> dict[str, Any]:
    """Empty for whatever is not a JSON file that holds a mapping."""
    try:
        document = load_json(path, max_bytes) if path.suffix.lower() == ".json" and path.is_file() else None
    except InputError:
        return {}
    return document if isinstance(document, dict) else {}


def _checksum(video: Path, record: dict[str, Any]) -> str:
    return f"{crc32(json.dumps([video.stem, record | {'checksum': ''}], sort_keys=True).encode()):08x}"


def _is_our_subtitles(path: Path) -> bool:
    small = path.is_file() and path.stat().st_size <= MAX_LINES_BYTES
    return small and is_as_written(path.read_text(encoding="utf-8", errors="replace"))
