"""`mev_wan.generate`, whose steps the command takes too. Everything is checked before torch or any weights load."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from PIL import Image

from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.data.video.stills import read_picture
from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import hash_value
from mev_wan.files.layers import expanded
from mev_wan.generation.options import Runtime, Setup, generation_options
from mev_wan.generation.plan import Planner, VideoJob, check_targets, share
from mev_wan.generation.record import VideoRecord, read_record, still_to_make
from mev_wan.generation.sources import Earlier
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
    - Sampling: `seed` or `seeds`, `height`, `width`, `num_frames`, `steps`, `guidance`, `guidance_2`,
      `negative_prompt`, `shift`, `sampler`, `timesteps`.
    - Method: `flat`, `binding`, `self_attention`, `preset`, `vae_tiling`, `quantise`, `decoder`.
    - Starting from something: `from_video`, `keep_pictures`, `image`, `last_image`, `reference`, `video`, `redo`,
      `caption`.
    - Files: `overwrite`, `resume`, `switch_frames`, and `extra` for more keys in each record.
    - Running: `device`, `offload`, `compile`, `attention_backend`, `memory_check`, `batch`, `context_parallel`. With
      `distributed=True`, the ranks of torchrun or srun share the work, and each returns only its own videos.
    """
    options, out = generation_options(keywords), Path(out).expanduser()
    sources = [timelines] if isinstance(timelines, Source) else timelines
    with ExitStack() as stack:
        jobs = plan_jobs([_with_pictures_saved(source, out, stack) for source in sources], out, options)
        videos = run_jobs(jobs, options, progress)
        stack.pop_all()
    draw_sheets(jobs, videos, options)
    return out if videos == [out] else videos


def plan_jobs(sources: Sequence[Source], out: Path, options: Mapping[str, Any]) -> list[VideoJob]:
    if options.keys() >= {"seed", "seeds"}:
        raise InputError("give `seed` or `seeds`, not both")
    files = read_sources(sources, options.get("switch_frames"))
    single = is_one_file(out, sum(len(timelines) for _, timelines in files), ".mp4")
    planners: dict[Setup | None, Planner] = {}
    jobs = []
    for own, timelines in files:
        for name, place, timeline in timelines:
            timeline, target = _edited(timeline, options), out if single else out / f"{name}.mp4"
            record, _, shows, compare = earlier = Earlier.of(timeline, Path(place), own, options)
            recorded = record.setup if record else None
            planner = planners[recorded] = planners.get(recorded) or Planner.of(options, recorded)
            asked = earlier.asked(timeline, options, record.asked(planner) if record else {})
            if own is None:  # another record's own keys say nothing of this video
                asked["extra"] = options.get("extra", {})
            asked["new_seed"] = "seeds" in options or (record is not None and asked["seed"] != record.seed)
            before = shows.shown if shows and (compare or "redo" in asked) else None
            job = planner.job(
                timeline, target, place, asked, record.defaults(planner) if record else None, before, compare
            )
            if record is not None:
                _check_unchanged(record, job, options, edits=earlier.video is not None)
            tries = [(seed, target.with_stem(f"{target.stem}-seed{seed}")) for seed in options.get("seeds", ())]
            jobs += [job._replace(seed=seed, target=path) for seed, path in tries] or [job]
    return jobs


def _check_unchanged(record: VideoRecord, job: VideoJob, options: Mapping[str, Any], edits: bool) -> None:
    """Refuse to use, on a record's word alone, a file that has changed. An edit compares pictures and LoRAs itself."""
    for changed in record.changed_sources(job):
        option = changed.split()[0].lower()
        is_weights = option in (*Setup.model_fields, "lora")
        if options.keys() & {option, f"{option}_2", "pipeline" if is_weights else option} or (edits and not is_weights):
            continue
        if Path(changed).is_absolute():
            raise InputError(f"{job.place}: {changed} has changed since this video was made; edit it with `from_video`")
        raise InputError(
            f"{job.place}: its {changed} has changed since this video was made; "
            f"name it with `{option}` to use it as it is now"
        )


def _edited(timeline: Timeline, options: Mapping[str, Any]) -> Timeline:
    """With any new `caption`, and with its files named in full, as its record must name them."""
    events, caption, redo = list(timeline.listed), options.get("caption"), options.get("redo")
    if caption is not None:
        if not isinstance(redo, int) or not 1 <= redo <= len(events):
            raise InputError(f"`caption` needs `redo` with an event's number, from 1 to {len(events)}")
        events[redo - 1] = replace(events[redo - 1], caption=caption)
    return replace(timeline, events=tuple(events)).with_files(lambda name: str(expanded(name).absolute()))


def _with_pictures_saved(source: Source, out: Path, undo: ExitStack) -> Source:
    if not isinstance(source, Timeline):
        return source
    keyframes = [replace(keyframe, image=_saved(keyframe.image, out, undo)) for keyframe in source.keyframes]
    return Timeline(source.prompt, source.listed, keyframes, [_saved(each, out, undo) for each in source.references])


def _saved(picture: Any, out: Path, undo: ExitStack) -> str | Path:
    """A record names files, so a picture that is in memory is saved beside the video. `undo` deletes a new one."""
    if isinstance(picture, str):
        return picture
    pixels = read_picture(picture)
    name = f"picture-{hash_value([pixels.shape, sha256(pixels.tobytes()).hexdigest()])[:12]}.png"
    if not (path := (out.parent if is_one_file(out, 1, ".mp4") else out) / name).exists():
        with atomic_path(path) as draft:
            Image.fromarray(pixels).save(draft)
        undo.callback(path.unlink, missing_ok=True)
    return path


def draw_sheets(every: list[VideoJob], written: list[Path], options: Mapping[str, Any]) -> None:
    if not (count := len(options.get("seeds", ()))):
        return
    from mev_wan.generation.contact_sheet import draw_contact_sheet

    for jobs in (every[first : first + count] for first in range(0, len(every), count)):
        if {job.target for job in jobs} <= {*written}:  # with several ranks, none may have them all
            stem = f"{jobs[0].target.stem.rpartition('-seed')[0]}-seeds-{jobs[0].seed}-{jobs[-1].seed}"
            if not (path := jobs[0].target.with_name(f"{stem}.png")).exists() or options.get("overwrite"):
                draw_contact_sheet(path, jobs)
            logger.info("The seeds are side by side in %s", path)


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
    for remark in dict.fromkeys(remark for job in jobs for remark in (*job.request.settings.remarks, *job.remarks)):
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
