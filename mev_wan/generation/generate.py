"""`mev_wan.generate`, which the command calls too. Everything is checked before torch or any weights load."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.errors import InputError
from mev_wan.generation.options import Runtime, Setup, generation_options
from mev_wan.generation.plan import Planner, VideoJob, check_targets, share
from mev_wan.generation.record import VideoRecord, read_record, still_to_make, video_path
from mev_wan.models.given import Given
from mev_wan.options import pick
from mev_wan.progress import Progress
from mev_wan.runtime import Ranks
from mev_wan.timeline import NamedTimeline, Timeline, read_timelines
from mev_wan.timeline.files import MAX_BYTES

Source = Timeline | str | Path
Listener = Callable[[Progress], object]

logger = logging.getLogger(__name__)


def generate(
    timelines: Source | Sequence[Source], out: str | Path, *, progress: Listener | None = None, **keywords: Any
) -> Path | list[Path]:
    """Make a video of each timeline, with its record and subtitles beside it, and return where they are.

    A timeline is a `Timeline`, a timeline file or a video's record. `out` is an .mp4 file, or a folder. `progress` is
    called with a `Progress` after each step; if it raises, the work stops and leaves no partial file.

    The keywords are the options of `mev-wan generate`, whose `--help` explains each. One that is left out comes from
    the record, or else from the adapter and the model.

    - Weights: `model`, a name or a loaded `MEVWanPipeline`; `transformer`, `transformer_2`, `adapter`,
      `allow_other_base`, `lora`, `lora_2`, `dtype`.
    - Sampling: `seed`, `height`, `width`, `num_frames`, `steps`, `guidance`, `guidance_2`, `negative_prompt`, `shift`,
      `sampler`, `timesteps`.
    - Method: `flat`, `self_attention`, `preset`, `vae_tiling`.
    - Starting from something: `image`, `last_image`, `video`, `redo`, `caption`.
    - Files: `overwrite`, `resume`, `switch_frames`, and `extra` for more keys in each record.
    - Running: `device`, `offload`, `compile`, `attention_backend`, `memory_check`, `batch`, `context_parallel`. With
      `distributed=True`, the ranks of torchrun or srun share the work, and each returns only its own videos.
    """
    options, out = generation_options(keywords), Path(out).expanduser()
    jobs = plan_jobs([timelines] if isinstance(timelines, Source) else timelines, out, options)
    videos = run_jobs(jobs, options, progress)
    return out if videos == [out] else videos


def plan_jobs(sources: Sequence[Source], out: Path, options: Mapping[str, Any]) -> list[VideoJob]:
    files = read_sources(sources, options.get("switch_frames"))
    single = is_one_file(out, sum(len(timelines) for _, timelines in files), ".mp4")
    planners: dict[Setup | None, Planner] = {}
    jobs = []
    for source, (record, timelines) in zip(sources, files, strict=True):
        recorded = record.setup if record else None
        planner = planners[recorded] = planners.get(recorded) or Planner.of(options, recorded)
        asked = _over_record(options, record, planner, Path(str(source))) if record else options
        for name, place, timeline in timelines:
            target, defaults = out if single else out / f"{name}.mp4", record.defaults(planner) if record else None
            jobs.append(planner.job(_recaptioned(timeline, options), target, place, asked, defaults))
            changed = record and record.changed_source(jobs[-1])
            option = changed.split()[0].lower() if changed else ""
            naming = {option, f"{option}_2", "redo" if option == "video" else option}
            naming |= set() if option in Given.model_fields else {"pipeline"}
            if changed and naming.isdisjoint(options):
                raise InputError(
                    f"{place}: its {changed} has changed since this video was made; "
                    f"name it with `{option}` to use it as it is now"
                )
    return jobs


def _over_record(options: Mapping[str, Any], record: VideoRecord, planner: Planner, path: Path) -> dict[str, Any]:
    """Pictures replace a recorded video, and the reverse."""
    asked = record.asked(planner)
    for group, other in ({"image", "last_image"}, ("video", "redo")), ({"video", "redo"}, ("image", "last_image")):
        if options.keys() & group:
            asked = {key: value for key, value in asked.items() if key not in other}
    if "redo" in options and "video" not in options:
        asked["video"] = video_path(path)
        if "caption" not in options:  # the same noise would give the same frames again
            asked["seed"] = (record.seed + 1) % 2**64
    return asked | dict(options)


def _recaptioned(timeline: Timeline, options: Mapping[str, Any]) -> Timeline:
    if (caption := options.get("caption")) is None:
        return timeline
    if not isinstance(redo := options.get("redo"), int) or not 1 <= redo <= len(timeline.events):
        raise InputError(f"`caption` needs `redo` with an event's number, from 1 to {len(timeline.events)}")
    return Timeline(
        timeline.prompt, [replace(e, caption=caption) if n == redo else e for n, e in enumerate(timeline.events, 1)]
    )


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
        raise InputError(f"`out` {out}: {file} is a file, and not a folder")
    if is_folder:
        return False
    if count > 1:
        raise InputError(f"`out` {out}: with several timelines it must be a folder")
    if out.suffix.lower() != suffix:
        raise InputError(f"`out` {out}: the file's name must end in {suffix}")
    return True


def run_jobs(jobs: Sequence[VideoJob], options: Mapping[str, Any], progress: Listener | None = None) -> list[Path]:
    """Make what is not yet made, and return the videos that were this process's to write."""
    check_targets((job.target, job.place) for job in jobs)
    for remark in dict.fromkeys(remark for job in jobs for remark in job.request.settings.remarks):
        logger.warning(remark)
    runtime = Runtime(**pick(Runtime, options))
    ranks = Ranks.from_environment() if options.get("distributed") or runtime.context_parallel else Ranks()
    if not 0 <= ranks.rank < ranks.count:
        raise InputError(f"the environment makes this rank {ranks.rank} of {ranks.count}, and ranks count from 0")
    together = ranks.count > 1 and runtime.context_parallel
    if together is None and len(jobs) == 1 and "MASTER_PORT" in os.environ and "pipeline" not in options:
        together = jobs[0].setup.model_folder().config("transformer")["num_attention_heads"] % ranks.count == 0
    runtime = runtime.model_copy(update={"device": ranks.device(runtime.device), "context_parallel": bool(together)})
    if not together:  # each rank looks only at its own files, so none can race another
        jobs, ranks = share(jobs, ranks.rank, ranks.count), Ranks()
    with ranks.joined():
        left = ranks.first(still_to_make, jobs, runtime.overwrite, runtime.resume)
        if len(left) < len(jobs):
            logger.info("%d of %d videos are already made", len(jobs) - len(left), len(jobs))
        if left:
            from mev_wan.generation.run import make_videos

            make_videos(left, runtime, options.get("pipeline"), progress or (lambda _: None))
    return [] if ranks.rank else [job.target for job in jobs]
