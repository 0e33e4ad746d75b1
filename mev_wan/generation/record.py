"""The files beside a video: a record from which it can be made again, and its events as subtitles."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import filterfalse, groupby
from operator import not_
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal
from zlib import crc32

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from mev_wan.data.names import search_keys
from mev_wan.data.video.media import find_media
from mev_wan.data.video.sound import SoundSpan
from mev_wan.data.video.write import encode_video
from mev_wan.errors import InputError, located
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import Sources, first_change, hash_file
from mev_wan.files.documents import parse_json, read_bytes
from mev_wan.files.locks import locked_name
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.generation.edits import Outline
from mev_wan.generation.options import Setup
from mev_wan.generation.plan import Planner, VideoJob
from mev_wan.models.few_steps import recognise, schedules_of
from mev_wan.models.folder import EXPERTS
from mev_wan.models.given import Given
from mev_wan.models.pieces import Kept
from mev_wan.models.request import Request
from mev_wan.models.sampling import Sampling
from mev_wan.options import pick
from mev_wan.timeline import Timeline
from mev_wan.timeline.files import MAX_LINES_BYTES, SIDECAR_KEY, parse_timeline
from mev_wan.timeline.subtitles import is_as_written, webvtt

SEEN_IN_TRAINING = "seen_in_training"
FIRST_NANO_ADAPTER = "nano-v1"  # records may name it, though it is no longer shipped
_STEP_SETTINGS = ("sampler", "timesteps", "num_inference_steps", "guidance_scale", "guidance_scale_2")
_SPARSE = {"fastwan", "rcm", "rcm-i2v"}  # the schedules of FastWan and TurboWan


class CutShort(BaseModel):
    """A text of which the encoder read only the start."""

    what: str  # "event 2", "the prompt", "the negative prompt" or "the flat prompt"
    tokens: int
    read: int


class VideoRecord(Setup):
    model_config = ConfigDict(frozen=True, extra="allow")

    format_version: Literal[1, 2] = 2
    mev_wan_version: str
    timeline: dict[str, Any]  # as it was given; the video shows it scaled to fill the frames
    settings: Sampling
    seed: int
    negative_prompt: str = ""
    given: Annotated[dict[str, Any], AfterValidator(lambda given: Given(**given).supplied)] = Field({}, exclude_if=not_)
    made_from: Sources | None = None  # None in a record that does not know
    outline: Outline | None = None  # what the video shows, even once `timeline` has been edited; None in version 1
    method: dict[str, Any]
    cut_short: list[CutShort]
    checksum: str = ""  # a record that has been edited or renamed is the user's, and is never replaced

    @classmethod
    def of(cls, job: VideoJob, method: dict[str, Any], cut_short: Sequence[Any] = ()) -> "VideoRecord":
        if taken := sorted(job.extra.keys() & cls.model_fields.keys()):
            raise ValueError(f"{taken[0]} is one of the record's own keys")
        settings, (timeline,) = job.request.settings.sampling, job.request.timelines
        request = {"timeline": timeline.to_dict(), "seed": job.seed, "negative_prompt": settings.negative_prompt}
        request |= {"settings": settings.replace(negative_prompt=""), "given": job.request.given.supplied}
        cut = [CutShort(what=text.what, tokens=text.tokens, read=text.read) for text in cut_short]
        made = {"made_from": job.made_from, "outline": job.outline, "method": method, "cut_short": cut}
        record = cls.model_validate(
            {SIDECAR_KEY: version("mev-wan"), **dict(job.setup), **request, **made, **job.extra}
        )
        return record.model_copy(update={"checksum": _checksum(job.target, json.loads(record.model_dump_json()))})

    @property
    def setup(self) -> Setup:
        tiled = self.vae_tiling or self.method.get("vae_tiling", False)  # the decoder tiles when it runs out of memory
        adapter = "nano" if self.adapter == FIRST_NANO_ADAPTER else self.adapter
        changes = {"vae_tiling": tiled, "adapter": adapter}
        old_auto = self.format_version == 1 and self.self_attention == "auto"
        if old_auto and self.method.get("self_attention") == "windowed":
            changes["self_attention"] = "windowed"  # long videos were not yet made in pieces
        elif old_auto and _SPARSE.intersection(_schedules(self, loras=False)):
            changes["self_attention"] = "dense"  # their sparse attention was not yet run
        return Setup.model_validate(pick(Setup, dict(self)) | changes)

    @property
    def shown(self) -> Outline:
        return self.outline or self._outline_of(parse_timeline(self.timeline))

    def is_edited(self, timeline: Timeline) -> bool:
        """Whether this timeline is not the one that the video was made from."""
        return self._outline_of(timeline) != self.shown

    def _outline_of(self, timeline: Timeline) -> Outline:
        return Outline.of(timeline, self.settings, self.loras, self.made_from or {})

    def asked(self, planner: Planner) -> dict[str, Any]:
        """The options that ask for this video again."""
        extra, adapter = dict(self.model_extra or {}), planner.model.adapter
        if planner.setup.adapter != self.adapter:  # MEV-Eval's mark is true of one adapter only
            extra.pop(SEEN_IN_TRAINING, None)
            if adapter and adapter.was_trained_on(*search_keys(str(extra.get("uuid")))):
                extra[SEEN_IN_TRAINING] = True
        return self.given | {"seed": self.seed, "num_frames": self.settings.num_frames, "extra": extra}

    def defaults(self, planner: Planner) -> Sampling:
        """The recorded settings. Where the planner's weights are distilled differently, the steps are theirs."""
        settings = self.settings.replace(negative_prompt=self.negative_prompt)
        if "distilled_for" in self.method:
            same = self.method["distilled_for"] == planner.model.distilled_for
        else:  # in a version 1 record, only the names tell
            same = _schedules(self) == _schedules(planner.setup)
        if same:
            return settings
        return settings.model_copy(update={key: getattr(planner.model.defaults, key) for key in _STEP_SETTINGS})

    def check_unchanged(self, job: VideoJob, options: Mapping[str, Any], is_edit: bool) -> None:
        """Refuse a file that has changed since this video was made, unless the options name it again.

        An edit checks only the weights: it makes again the frames whose pictures or event LoRAs have changed.
        """
        # A record with no hashes is older than today's adapter for nano.
        recorded = self.made_from or ({"adapter": ""} if self.setup.adapter == job.setup.adapter == "nano" else {})
        for name in (name for name, content in recorded.items() if job.made_from.get(name, content) != content):
            option = name.split()[0].lower()
            is_weights = option in (*Setup.model_fields, "lora")
            if options.keys() & {option, f"{option}_2"} or ("pipeline" in options if is_weights else is_edit):
                continue
            if Path(name).is_absolute():
                raise InputError(
                    f"{job.place}: {name} has changed since this video was made; edit it with `from_video`"
                )
            raise InputError(
                f"{job.place}: its {name} has changed since this video was made; "
                f"name it with `{option}` to use it as it is now"
            )

    def differs_from(self, job: VideoJob) -> str | None:
        """Why this video is not the one that `job` asks for, if it is not."""
        if self.made_from is None:
            return "its record has no hashes of the weights, which may have changed"
        recorded, asked = self._choices(), VideoRecord.of(job, self.method)._choices()
        key = first_change({key: recorded.get(key) for key in (*asked, *EXPERTS)}, asked)
        return key and f"its {key} is not what is asked for now"

    def _choices(self) -> dict[str, Any]:
        """All that decides the video's pixels. Files count by their content, and not by their names."""
        ignored = {SIDECAR_KEY, "checksum", "cut_short", "loras", "made_from", "settings", "allow_other_base"}
        ignored |= {"format_version", "outline"}
        scales: dict[str, Any] = {"LoRA's scale": [(lora.scale, lora.low_noise) for lora in self.loras]}
        scales["timeline"] = parse_timeline(self.timeline)  # in which the order of the events does not count
        return dict(self.settings) | self.model_dump(mode="json", exclude=ignored) | scales | (self.made_from or {})


def _schedules(setup: Setup, loras: bool = True) -> list[str]:
    """The distilled schedules that the weights' names imply. No file is read: a record's model may be gone."""
    return schedules_of([recognise(setup.transformer or setup.model), *(one.schedule for one in setup.loras if loras)])


def read_record(path: Path, max_bytes: int = MAX_LINES_BYTES) -> VideoRecord | None:
    """None if the file is not a video's record."""
    return read_stored(path, VideoRecord) if SIDECAR_KEY in _document(path, max_bytes) else None


def record_of(video: Path) -> VideoRecord | None:
    """The record beside a video. NAME.mp4.json comes first, as it is only used where NAME.json is the user's."""
    found = (read_record(path) for path in (video.with_name(f"{video.name}.json"), video.with_suffix(".json")))
    return next(filter(None, found), None) if video.suffix.lower() == ".mp4" else None


def record_path(video: Path) -> Path:
    return _beside(video, ".json", lambda path: (record := _document(path)).get("checksum") == _checksum(video, record))


def video_path(record: Path) -> Path:
    """The video that a record lies beside."""
    video = record.with_name(record.stem.removesuffix(".mp4") + ".mp4")
    if not video.is_file():
        raise InputError(f"{record}: there is no {video.name} beside it; name the video with `video`")
    return video


def subtitles_path(video: Path) -> Path:
    return _beside(video, ".vtt", _is_our_subtitles)


def still_to_make(jobs: Sequence[VideoJob], overwrite: bool = False, resume: bool = False) -> list[VideoJob]:
    """`resume` leaves out each video that was made as it is now asked for. `overwrite` allows replacing any other."""
    left = []
    for job in jobs:
        path, _ = record_path(job.target), subtitles_path(job.target)
        if job.target.is_dir():
            raise InputError(f"{job.target}: it is a folder")
        if job.target.exists():
            fault = "it exists; pass `overwrite=True` to replace it, or `resume=True` to keep what is done"
            if resume:
                record = read_record(path) if path.exists() else None
                cause = record.differs_from(job) if record else "no record says how it was made"
                if cause is None:
                    continue
                fault = f"{cause}; add `overwrite=True` to replace it"
            if not overwrite:
                raise InputError(f"{job.target}: {fault}")
        left.append(job._replace(replace=overwrite))
    return left


def check_writable(folders: Iterable[Path]) -> None:
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=folder) as file:
                file.write(b" ")
        except OSError as error:
            raise InputError(f"{folder}: cannot be written to: {error.strerror}") from None


@contextmanager
def claimed(job: VideoJob) -> Iterator[None]:
    """Keep other runs from this video while it is being made."""
    with locked_name(job.target, "run"):
        if job.target.exists() and not job.replace:
            raise InputError(f"{job.target}: another run has made it since this one began")
        yield


def write_outputs(job: VideoJob, pieces: Iterable[np.ndarray], method: Callable[[], Any], cut: Sequence[Any]) -> None:
    """The video is renamed into place last, so one that exists is complete, with its own record and subtitles."""
    (timeline,), settings = job.request.timelines, job.request.settings.sampling
    events = timeline.scaled_to(settings.num_frames / settings.fps).events
    with atomic_path(job.target, durable=True) as draft:
        with located(job.target):
            encode_video(draft, pieces, settings.fps, subtitles=events, sound=_sound(job.request))
        if job.target.exists() and not job.replace:  # no lock stops another program
            kept = draft.replace(job.target.with_stem(f"{job.target.stem}-{hash_file(draft)[:8]}"))
            raise InputError(f"{job.target}: something else has written it meanwhile, so the new video is {kept.name}")
        path, subtitles = record_path(job.target), subtitles_path(job.target)
        with atomic_path(path) as record_draft, atomic_path(subtitles, durable=True) as subtitles_draft:
            write_stored(record_draft, VideoRecord.of(job, method(), cut))  # decoding may change the method
            subtitles_draft.write_text(webvtt(events), encoding="utf-8")
            job.target.unlink(missing_ok=True)


def _sound(request: Request) -> list[SoundSpan]:
    """The source's sound moves with its frames, and goes on under new frames that take the place of as many old."""
    if request.given.video is None:
        return []
    sampling, media, spans = request.settings.sampling, find_media(request.given.video), []
    runs = [(shift, list(group)) for shift, group in groupby(request.given.kept or [Kept(0, 1)], lambda run: run.shift)]
    for number, (shift, group) in enumerate(runs, 1):
        start = group[0].start if number > 1 else max(0, shift)
        stop = group[-1].stop if number < len(runs) else sampling.num_frames
        spans.append(SoundSpan(media, *(frame / sampling.fps for frame in (start - shift, stop - shift, start))))
    return spans


def _beside(video: Path, suffix: str, is_ours: Callable[[Path], bool]) -> Path:
    """Where to write NAME.json or NAME.vtt. If that is the user's file, such as the timeline, it is NAME.mp4.json."""
    names = video.with_suffix(suffix), video.with_name(video.name + suffix)
    for path in (*filter(is_ours, names), *filterfalse(lexists, names)):
        return path
    raise InputError(f"{video}: {names[0].name} and {names[1].name} are both your own files; choose another name")


def _document(path: Path, max_bytes: int = MAX_LINES_BYTES) -> dict[str, Any]:
    """Empty for whatever is not a JSON file that holds a mapping."""
    try:
        document = path.suffix.lower() == ".json" and path.is_file() and parse_json(read_bytes(path, max_bytes))
    except InputError:
        return {}
    return document if isinstance(document, dict) else {}


def _checksum(video: Path, record: dict[str, Any]) -> str:
    return f"{crc32(json.dumps([video.stem, record | {'checksum': ''}], sort_keys=True).encode()):08x}"


def _is_our_subtitles(path: Path) -> bool:
    small = path.is_file() and path.stat().st_size <= MAX_LINES_BYTES
    return small and is_as_written(path.read_text(encoding="utf-8", errors="replace"))
