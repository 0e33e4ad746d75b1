"""`mev_wan.generate`, which the command calls too. Everything is checked before torch or any weights load."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.errors import InputError, describe
from mev_wan.generation.plan import Planner, Runtime, Setup, StyleLora, VideoJob, check_targets, share
from mev_wan.generation.record import VideoRecord, read_record, still_to_make
from mev_wan.models.sampling import Sampling
from mev_wan.timeline import NamedTimeline, Timeline, read_timelines
from mev_wan.timeline.files import MAX_BYTES

Source = Timeline | str | Path


class Options(BaseModel):
    """The command's options. What is None comes from a video's record, or else from the adapter and the model."""

    model_config = ConfigDict(extra="forbid")

    model: str | Path | None = None
    adapter: str | Path | None = None
    allow_other_base: bool | None = None
    flat: bool | None = None
    lora: list[str | Path] | str | Path | None = None  # each is FILE or FILE:SCALE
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
    shift: float | None = None
    sampler: str | None = None
    extra: Mapping[str, Any] | None = None  # more keys for each video's record
    switch_frames: str | None = None

    device: str | None = None
    offload: Literal["none", "text", "model", "group", "sequential"] | None = None
    compile: bool = False
    attention_backend: str | None = None
    memory_check: bool = True
    batch: bool = True
    resume: bool = False
    overwrite: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Options":
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(describe(error)) from None

    def setup(self, recorded: Setup | None = None) -> Setup:
        if recorded is None and self.model is None:
            raise InputError("give --model: nano, a Hub repo or a folder")
        changes = {key: getattr(self, key, None) for key in Setup.model_fields}
        changes |= {key: str(changes[key]) for key in ("model", "adapter") if changes[key] is not None}
        if self.lora is not None:
            files = self.lora if isinstance(self.lora, list) else [self.lora]
            changes["loras"] = tuple(StyleLora.parse(str(file)) for file in files)
        if self.flat or self.adapter:  # either one replaces the binding that was recorded
            changes |= {"flat": bool(self.flat), "adapter": changes["adapter"] or "none"}
        return (recorded or Setup(model=str(self.model))).replace(**changes)

    def request(self) -> dict[str, Any]:
        """Keywords for `Planner.job`: those that were given."""
        return self.model_dump(include={"seed", "extra", *Sampling.model_fields}, exclude_none=True)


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
    for record, timelines in files:
        planner = planner_for(options.setup(record.setup if record else None))
        request = (record.request(planner) if record else {}) | options.request()
        for name, place, timeline in timelines:
            jobs.append(planner.job(timeline, out if single else out / f"{name}.mp4", place, **request))
            changed = record and record.changed_source(jobs[-1])
            if changed and not getattr(options, option := changed.split()[0].lower()):
                raise InputError(
                    f"{place}: its {changed} has changed since this video was made; "
                    f"name it with --{option} to use it as it is now"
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
    """Make this process's share of the videos. It looks only at its own files, so no rank can race another."""
    check_targets((job.target, job.place) for job in jobs)
    device = options.device
    if {"RANK", "SLURM_PROCID"} & os.environ.keys():  # asking costs the import of torch
        from mev_wan.runtime import Ranks

        ranks = Ranks.from_environment()
        if not 0 <= ranks.rank < ranks.count:
            raise InputError(f"the environment makes this rank {ranks.rank} of {ranks.count}, and ranks count from 0")
        jobs, device = share(jobs, ranks.rank, ranks.count), ranks.device(device)
    left = still_to_make(jobs, options.overwrite, options.resume)
    if len(left) < len(jobs):
        print(f"{len(jobs) - len(left)} of {len(jobs)} videos are already made", file=sys.stderr)
    if left:
        from mev_wan.generation.run import make_videos

        runtime = Runtime(**options.model_dump(include={*Runtime._fields}))._replace(device=device)
        for path in make_videos(left, runtime):
            if done is not None:
                done(path)
