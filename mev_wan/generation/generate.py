"""`mev_wan.generate`, which the command calls too. Everything is checked before torch or any weights load."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.errors import InputError, checked
from mev_wan.generation.plan import Planner, Runtime, Setup, StyleLora, VideoJob, check_targets, share
from mev_wan.generation.record import VideoRecord, read_record, still_to_make, video_path
from mev_wan.models.given import Given
from mev_wan.models.sampling import Sampling
from mev_wan.runtime import Ranks
from mev_wan.timeline import NamedTimeline, Timeline, read_timelines
from mev_wan.timeline.files import MAX_BYTES

Source = Timeline | str | Path


class Options(BaseModel):
    """The command's options. What is None comes from a video's record, or else from the adapter and the model."""

    model_config = ConfigDict(extra="forbid")

    model: str | Path | None = None
    transformer: str | Path | None = None
    adapter: str | Path | None = None
    allow_other_base: bool | None = None
    flat: bool | None = None
    lora: list[str | Path] | str | Path | None = None  # each is FILE or FILE:SCALE
    lora_2: list[str | Path] | str | Path | None = None
    self_attention: str | None = None
    preset: str | None = None
    vae_tiling: bool | None = None
    dtype: str | None = None

    seed: int | None = None
    negative_prompt: str | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    num_inference_steps: int | None = Field(None, validation_alias=AliasChoices("steps", "num_inference_steps"))
    guidance_scale: float | None = Field(None, validation_alias=AliasChoices("guidance", "guidance_scale"))
    guidance_scale_2: float | None = Field(None, validation_alias=AliasChoices("guidance_2", "guidance_scale_2"))
    shift: float | None = None
    sampler: str | None = None
    timesteps: list[float] | None = None
    image: str | Path | None = None
    last_image: str | Path | None = None
    video: str | Path | None = None
    redo: int | tuple[float, float] | None = None
    caption: str | None = None  # a new one, for the event that `redo` numbers
    extra: Mapping[str, Any] | None = None  # more keys for each video's record
    switch_frames: str | None = None

    device: str | None = None
    offload: Literal["none", "text", "model", "group", "sequential"] | None = None
    compile: bool = False
    attention_backend: str | None = None
    memory_check: bool = True
    batch: bool = True
    context_parallel: bool | None = None
    resume: bool = False
    overwrite: bool = False

    @field_validator("redo", mode="before")
    @classmethod
    def _read_span(cls, redo: Any) -> Any:
        if not isinstance(redo, str) or redo.isdecimal():
            return redo
        if span := re.fullmatch(r"\s*([\d.]+)\s*s?\s*[-–:,]\s*([\d.]+)\s*s?\s*", redo):
            return span.groups()
        raise ValueError(f"it is an event's number, such as 2, or seconds, such as 1.5-3, not {redo!r}")

    @field_validator("timesteps", mode="before")
    @classmethod
    def _read_list(cls, timesteps: Any) -> Any:
        return timesteps.replace(",", " ").split() if isinstance(timesteps, str) else timesteps

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Options":
        return checked(cls, options)

    def setup(self, recorded: Setup | None = None) -> Setup:
        if recorded is None and self.model is None:
            raise InputError("give --model: nano, a Hub repo or a folder")
        changes = {key: getattr(self, key, None) for key in Setup.model_fields}
        changes |= {key: str(changes[key]) for key in ("model", "transformer", "adapter") if changes[key] is not None}
        loras: list[StyleLora] = []
        for low_noise, files in ((False, self.lora), (True, self.lora_2)):
            if files is None and recorded is not None:
                loras += [lora for lora in recorded.loras if lora.low_noise == low_noise]
            for file in files if isinstance(files, list) else filter(None, [files]):
                loras.append(StyleLora.parse(str(file)).model_copy(update={"low_noise": low_noise}))
        changes["loras"] = loras
        if self.flat or self.adapter:  # either one replaces the binding that was recorded
            changes |= {"flat": bool(self.flat), "adapter": changes["adapter"] or "none"}
        return (recorded or Setup(model=str(self.model))).replace(**changes)

    def request(self, recorded: Given | None = None) -> dict[str, Any]:
        """Keywords for `Planner.job`: those that were given. Pictures replace a recorded video, and the reverse."""
        request = self.model_dump(include={"seed", "extra", *Sampling.model_fields}, exclude_none=True)
        given = recorded or Given()
        if self.image or self.last_image:
            given = given._replace(video=None, redo=None)
        if self.video or self.redo is not None:
            given = given._replace(image=None, last_image=None)
        given = given._replace(**{key: value for key, value in self if key in Given._fields and value is not None})
        return request | ({} if given == Given() else {"given": given})

    def recaptioned(self, timeline: Timeline) -> Timeline:
        if self.caption is None:
            return timeline
        if not isinstance(self.redo, int) or not 1 <= self.redo <= len(timeline.events):
            raise InputError(f"--caption needs --redo with an event's number, from 1 to {len(timeline.events)}")
        events = [replace(e, caption=self.caption) if n == self.redo else e for n, e in enumerate(timeline.events, 1)]
        return Timeline(timeline.prompt, events)


def generate(timelines: Source | Sequence[Source], out: str | Path, **options: Any) -> Path | list[Path]:
    """Make a video of each timeline, with its record and subtitles beside it, and return where they are.

    A timeline is a `Timeline`, a timeline file or a video's record. `out` is an .mp4 file, or a folder. The keywords
    are the options of `mev-wan generate`, such as `model="nano"`, `seed=3` and `overwrite=True`.
    """
    chosen, out = Options.of(options), Path(out).expanduser()
    jobs = plan_jobs([timelines] if isinstance(timelines, Source) else timelines, out, chosen)
    run_jobs(jobs, chosen)
    return out if [job.target for job in jobs] == [out] else [job.target for job in jobs]


def plan_jobs(sources: Sequence[Source], out: Path, options: Options) -> list[VideoJob]:
    files = read_sources(sources, options.switch_frames)
    single = is_one_file(out, sum(len(timelines) for _, timelines in files), ".mp4")
    planner_for, jobs = cache(Planner), []
    for source, (record, timelines) in zip(sources, files, strict=True):
        planner = planner_for(options.setup(record.setup if record else None))
        request = (record.request(planner) if record else {}) | options.request(record.given if record else None)
        if record and options.redo is not None and options.video is None:
            record = record.model_copy(update={"given": None})  # the take itself is the source now
            request["given"] = request["given"]._replace(video=video_path(Path(str(source))))
            if options.seed is None and options.caption is None:  # the same noise would give the same frames again
                request["seed"] = (record.seed + 1) % 2**64
        for name, place, timeline in timelines:
            target = out if single else out / f"{name}.mp4"
            jobs.append(planner.job(options.recaptioned(timeline), target, place, **request))
            changed = record and record.changed_source(jobs[-1])
            option = changed.split()[0].lower() if changed else ""
            if changed and not (getattr(options, option) or (option == "lora" and options.lora_2)):
                raise InputError(
                    f"{place}: its {changed} has changed since this video was made; "
                    f"name it with --{option.replace('_', '-')} to use it as it is now"
                )
    return jobs


def read_sources(
    sources: Sequence[Source], switch_frames: str | None = None
) -> list[tuple[VideoRecord | None, list[NamedTimeline]]]:
    """Each source's record, if it is one, and its timelines."""
    return [
        (None, [NamedTimeline(f"video-{number:04d}", f"timeline {number}", source)])
        if isinstance(source, Timeline)
        else (read_record(Path(source), MAX_BYTES), read_timelines(Path(source), switch_frames))
        for number, source in enumerate(sources, 1)
    ]


def is_one_file(out: Path, count: int, suffix: str, other_suffixes: Sequence[str] = ()) -> bool:
    """Whether `out` names the file itself, and not a folder for the results of `count` timelines."""
    is_folder = out.is_dir() or out.suffix.lower() not in {suffix, ".gif", *VIDEO_SUFFIXES, *other_suffixes}
    if file := next(filter(Path.is_file, (out, *out.parents) if is_folder else out.parents), None):
        raise InputError(f"--out {out}: {file} is a file, and not a folder")
    if is_folder:
        return False
    if count > 1:
        raise InputError(f"--out {out}: with several timelines it must be a folder")
    if out.suffix.lower() != suffix:
        raise InputError(f"--out {out}: the file's name must end in {suffix}")
    return True


def run_jobs(jobs: Sequence[VideoJob], options: Options, done: Callable[[Path], object] | None = None) -> None:
    """Under torchrun or srun, the ranks share out the videos, or make each one together."""
    check_targets((job.target, job.place) for job in jobs)
    runtime = Runtime(**options.model_dump(include={*Runtime._fields} - {"context_parallel"}))
    ranks = Ranks.from_environment()
    if not 0 <= ranks.rank < ranks.count:
        raise InputError(f"the environment makes this rank {ranks.rank} of {ranks.count}, and ranks count from 0")
    runtime, together = runtime._replace(device=ranks.device(options.device)), options.context_parallel
    if together is None and len(jobs) == 1 and "MASTER_PORT" in os.environ:
        together = jobs[0].setup.model_folder().config("transformer")["num_attention_heads"] % ranks.count == 0
    if not together or ranks.count == 1:  # each looks only at its own files, so none can race another
        return _make(_left(share(jobs, ranks.rank, ranks.count), options), runtime, done)
    with ranks.joined():
        return _make(ranks.first(_left, jobs, options), runtime._replace(context_parallel=True), done)


def _left(jobs: Sequence[VideoJob], options: Options) -> list[VideoJob]:
    left = still_to_make(jobs, options.overwrite, options.resume)
    if len(left) < len(jobs):
        print(f"{len(jobs) - len(left)} of {len(jobs)} videos are already made", file=sys.stderr)
    return left


def _make(jobs: Sequence[VideoJob], runtime: Runtime, done: Callable[[Path], object] | None) -> None:
    if jobs:
        from mev_wan.generation.run import make_videos

        for path in make_videos(jobs, runtime):
            if done is not None:
                done(path)
