"""Make a video from each timeline, with its record and subtitles beside it."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mev_wan.cli.options import add_device_option
from mev_wan.errors import InputError

if TYPE_CHECKING:
    from mev_wan.models.jobs import Job
    from mev_wan.models.setup import Setup
    from mev_wan.models.sidecar import Sidecar
    from mev_wan.timeline.files import NamedTimeline

VIDEO_SUFFIXES = (".mp4", ".avi", ".gif", ".mkv", ".mov", ".webm")  # any other name is a folder's
OFFLOADS = ("none", "text", "model", "group", "sequential")


def add_arguments(parser: ArgumentParser) -> None:
    add_timeline_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE|DIR", help="an .mp4 file, or a folder")
    parser.add_argument("--seed", type=int, help="default: 0")
    add_generation_options(parser)


def add_timeline_arguments(parser: ArgumentParser) -> None:
    kinds = "YAML or JSON, a Prompt Relay or LongLive file, or the .json beside a video"
    parser.add_argument("timelines", nargs="+", type=Path, metavar="TIMELINE", help=kinds)
    parser.add_argument("--switch-frames", metavar="40,80", help="a LongLive file's switch_frame_indices")


def add_generation_options(parser: ArgumentParser) -> None:
    """What `setup_from`, `request_options` and `run_jobs` read."""
    add = parser.add_argument
    add("--model", metavar="nano|REPO|DIR", help="a Wan pipeline in diffusers' layout")
    add("--adapter", metavar="DIR|none", help="default: the one that ships with the model, if any")
    add("--allow-other-base", action="store_true", default=None, help="use the adapter on a fine-tune of its base")
    add("--flat", action="store_true", default=None, help="the baseline: all events in one prompt, with no adapter")
    add("--lora", action="append", metavar="FILE[:SCALE]", help="a style LoRA in safetensors; may be repeated")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from (default: the model's)")
    add("--height", type=int, help="in pixels (default: the model's)")
    add("--width", type=int, help="in pixels (default: the model's)")
    add("--num-frames", type=int, help="4n+1; the timeline is scaled to fill them (default: the timeline's length)")
    add("--steps", type=int, help="denoising steps (default: the model's)")
    add("--guidance", type=float, help="guidance scale (default: the model's)")
    add("--shift", type=float, help="how far the steps lean towards high noise (default: the model's)")
    add("--sampler", metavar="NAME", help="unipc, euler or dpm++ (default: the model's)")
    add("--self-attention", choices=("auto", "dense", "windowed"), help="default: auto, by the take's length")
    add("--preset", choices=("exact", "fast"), help="fast: sparse attention and a step cache (default: exact)")
    add_device_option(parser)
    add(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="the transformer's (default: what suits the device)"
    )
    add("--offload", choices=OFFLOADS, help="each saves more GPU memory, and is slower (default: the first that fits)")
    add("--vae-tiling", action=BooleanOptionalAction, help="decode in tiles, in less memory")
    add("--no-memory-check", action="store_true", help="start even if the request seems not to fit")
    add("--no-batch", action="store_true", help="make even toy sizes one at a time, so they repeat bit for bit")
    add("--compile", action="store_true", help="compile the transformer's block first")
    add("--attention-backend", metavar="NAME", help="one of diffusers' (default: torch's choice)")
    add("--resume", action="store_true", help="keep the videos that are already made as asked")
    add("--overwrite", action="store_true", help="replace videos that exist")


def run(arguments: Namespace) -> None:
    from mev_wan.models.jobs import Planner

    files = read_files(arguments)
    single = is_one_file(arguments.out, sum(len(timelines) for _, timelines in files), ".mp4", VIDEO_SUFFIXES)
    planner, jobs = cache(Planner), []
    for sidecar, timelines in files:
        setup = setup_from(arguments, sidecar.setup if sidecar else None)
        options = (sidecar.options if sidecar else {}) | request_options(arguments, seed=arguments.seed)
        options |= {"extra": sidecar.extra_for(planner(setup))} if sidecar else {}
        for name, place, timeline in timelines:
            target = arguments.out if single else arguments.out / f"{name}.mp4"
            jobs.append(planner(setup).job(timeline, target, place, **options))
            changed = sidecar and sidecar.changed_source(jobs[-1])
            if changed and not getattr(arguments, option := changed.split()[0].lower()):
                raise InputError(
                    f"{place}: its {changed} has changed since this video was made; "
                    f"name it with --{option} to use it as it is now"
                )
    run_jobs(jobs, arguments)


def read_files(arguments: Namespace) -> list[tuple["Sidecar | None", list["NamedTimeline"]]]:
    """Each file's record, if it is one, and its timelines."""
    from mev_wan.models.sidecar import read_sidecar
    from mev_wan.timeline.files import MAX_BYTES, read_timelines

    paths = arguments.timelines
    return [(read_sidecar(path, MAX_BYTES), read_timelines(path, arguments.switch_frames)) for path in paths]


def is_one_file(out: Path, count: int, suffix: str, file_suffixes: Sequence[str]) -> bool:
    """Whether `--out` names the file itself, and not a folder for the results of `count` timelines."""
    is_folder = out.is_dir() or out.suffix.lower() not in file_suffixes
    if file := next(filter(Path.is_file, (out, *out.parents) if is_folder else out.parents), None):
        raise InputError(f"--out {out}: {file} is a file, and not a folder")
    if is_folder:
        return False
    if count > 1:
        raise InputError(f"--out {out}: with several timelines it must be a folder")
    if out.suffix.lower() != suffix:
        raise InputError(f"--out {out}: the file's name must end in {suffix}")
    return True


def setup_from(arguments: Namespace, recorded: "Setup | None" = None) -> "Setup":
    """The options that were given, over a sidecar's setup or else the defaults."""
    from mev_wan.models.setup import Setup, StyleLora

    if recorded is None and arguments.model is None:
        raise InputError("give --model: nano, a Hub repo or a folder")
    changes = {key: getattr(arguments, key, None) for key in Setup.model_fields}
    changes["loras"] = tuple(map(StyleLora.parse, arguments.lora)) if getattr(arguments, "lora", None) else None
    if changes["flat"] or changes["adapter"]:  # either one replaces the binding that was recorded
        changes |= {"flat": bool(changes["flat"]), "adapter": changes["adapter"] or "none"}
    return (recorded or Setup(model=arguments.model)).replace(**changes)


def request_options(arguments: Namespace, **more: Any) -> dict[str, Any]:
    """Keywords for `Planner.job`: those that were given."""
    options = {
        key: getattr(arguments, key) for key in ("height", "width", "num_frames", "negative_prompt", "shift", "sampler")
    }
    options |= {"num_inference_steps": arguments.steps, "guidance_scale": arguments.guidance} | more
    return {key: value for key, value in options.items() if value is not None}


def run_jobs(jobs: Sequence["Job"], arguments: Namespace) -> None:
    """Make this process's share of the videos. It looks only at its own files, so no rank can race another."""
    from mev_wan.models.jobs import check_targets, share
    from mev_wan.models.setup import Runtime
    from mev_wan.models.sidecar import still_to_make

    check_targets((job.target, job.place) for job in jobs)
    device = arguments.device
    if {"RANK", "SLURM_PROCID"} & os.environ.keys():  # asking costs the import of torch
        from mev_wan.training.caching.ranks import Ranks

        ranks = Ranks.from_environment()
        if not 0 <= ranks.rank < ranks.count:
            raise InputError(f"the environment makes this rank {ranks.rank} of {ranks.count}, and ranks count from 0")
        jobs, device = share(jobs, ranks.rank, ranks.count), ranks.device(device)
    left = still_to_make(jobs, arguments.overwrite, arguments.resume)
    if len(left) < len(jobs):
        print(f"{len(jobs) - len(left)} of {len(jobs)} videos are already made", file=sys.stderr)
    if left:
        from mev_wan.models.production import produce

        switches = {"check_memory": not arguments.no_memory_check, "batch": not arguments.no_batch}
        runtime = Runtime(device, arguments.offload, arguments.compile, arguments.attention_backend, **switches)
        for path in produce(left, runtime):
            print(path, flush=True)
