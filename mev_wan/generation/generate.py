"""`mev_wan.generate`: plan every job, then run them. Everything is checked before torch or any weights load."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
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
from mev_wan.generation.contact_sheet import draw_contact_sheets
from mev_wan.generation.options import Runtime, generation_options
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
FILE_SUFFIXES = {*VIDEO_SUFFIXES, ".gif", ".png", ".jpg", ".jpeg", ".pdf", ".svg"}  # any other `out` is a folder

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
    with ExitStack() as on_failure:
        save = partial(_saved, out=out, on_failure=on_failure)
        sources = [source.with_files(save) if isinstance(source, Timeline) else source for source in sources]
        videos = run_jobs(plan_jobs(sources, out, options), options, progress)
        on_failure.pop_all()
    return out if videos == [out] else videos


def plan_jobs(sources: Sequence[Source], out: Path, options: Mapping[str, Any]) -> list[VideoJob]:
    if options.keys() >= {"seed", "seeds"}:
        raise InputError("give `seed` or `seeds`, not both")
    planner_for, jobs = cache(partial(Planner.of, options)), []
    for own, (_, place, timeline), target in read_sources(sources, out, options.get("switch_frames")):
        timeline = _edited(timeline, options)
        earlier = Earlier.of(timeline, Path(place), own, options)
        planner = planner_for(earlier.record and earlier.record.setup)
        named = target.with_stem(f"{target.stem}-seed*") if "seeds" in options else target  # as messages name it
        job = earlier.job(planner, timeline, named, place, options)
        tries = [(seed, target.with_stem(f"{target.stem}-seed{seed}")) for seed in options.get("seeds", ())]
        jobs += [job._replace(seed=seed, target=path) for seed, path in tries] or [job]
    return jobs


def _edited(timeline: Timeline, options: Mapping[str, Any]) -> Timeline:
    """The timeline with any new `caption`, and with absolute paths, which its record needs."""
    events, caption, redo = list(timeline.listed), options.get("caption"), options.get("redo")
    if caption is not None:
        if not isinstance(redo, int) or not 1 <= redo <= len(events):
            raise InputError(f"`caption` needs `redo` with an event's number, from 1 to {len(events)}")
        events[redo - 1] = replace(events[redo - 1], caption=caption)
    return replace(timeline, events=tuple(events)).with_files(lambda name: str(expanded(name).absolute()))


def _saved(picture: Any, out: Path, on_failure: ExitStack) -> str:
    """A record names files, so a picture that is in memory is saved beside the video."""
    if isinstance(picture, str):
        return picture
    pixels = read_picture(picture)
    name = f"picture-{hash_value([pixels.shape, sha256(pixels.tobytes()).hexdigest()])[:12]}.png"
    if not (path := (out.parent if _is_one_file(out, 1) else out) / name).exists():
        with atomic_path(path) as draft:
            Image.fromarray(pixels).save(draft)
        on_failure.callback(path.unlink, missing_ok=True)
    return str(path)


def read_sources(
    sources: Sequence[Source], out: Path, switch_frames: str | None = None, suffix: str = ".mp4"
) -> list[tuple[VideoRecord | None, NamedTimeline, Path]]:
    """Each timeline, with the record that it came from, if any, and the file to write for it."""
    found: list[tuple[VideoRecord | None, NamedTimeline]] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Timeline):
            found.append((None, NamedTimeline(f"video-{number:04d}", f"timeline {number}", source)))
        else:
            record = read_record(Path(source), MAX_BYTES)
            found += [(record, entry) for entry in read_timelines(source, switch_frames)]
    single = _is_one_file(out, len(found), suffix)
    return [(record, entry, out if single else out / f"{entry.name}{suffix}") for record, entry in found]


def _is_one_file(out: Path, count: int, suffix: str = ".mp4") -> bool:
    """Whether `out` names the file itself, and not a folder for the results of `count` timelines."""
    is_folder = out.is_dir() or out.suffix.lower() not in FILE_SUFFIXES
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
    """Make the videos that are not yet made, and return the paths of this process's share."""
    check_targets((job.target, job.place) for job in jobs)
    for job in jobs:
        inputs = filter(Path.exists, map(Path, job.request.given.files.values()))
        if job.target.exists() and any(map(job.target.samefile, inputs)):
            raise InputError(f"{job.target}: the new video is made from it, and needs it later; choose another `out`")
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
    written = [] if ranks.rank else jobs
    if "seeds" in options:
        draw_contact_sheets(written, len(options["seeds"]), runtime.overwrite)
    return [job.target for job in written]
