"""Make a video from each timeline, with its record and subtitles beside it."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mev_wan.cli.options import add_device_option
from mev_wan.models.few_steps import SCHEDULES

if TYPE_CHECKING:
    from mev_wan.generation.generate import Options

OFFLOADS = ("none", "text", "model", "group", "sequential")

print_path = partial(print, flush=True)


def add_arguments(parser: ArgumentParser) -> None:
    add_timeline_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE|DIR", help="an .mp4 file, or a folder")
    parser.add_argument("--seed", type=int, help="default: 0")
    add = parser.add_argument
    add("--image", metavar="FILE", help="a picture to start from")
    add("--last-image", metavar="FILE", help="a picture to end on, for the image models that take one")
    add("--video", metavar="FILE", help="a clip to go on from; the timeline covers it too")
    add("--redo", metavar="N|START-END", help="make only this event, or these seconds, of the video again")
    add("--caption", metavar="TEXT", help="a new caption for the event that --redo numbers")
    add_generation_options(parser)


def add_timeline_arguments(parser: ArgumentParser) -> None:
    kinds = "YAML or JSON, a Prompt Relay or LongLive file, or the .json beside a video"
    parser.add_argument("timelines", nargs="+", type=Path, metavar="TIMELINE", help=kinds)
    parser.add_argument("--switch-frames", metavar="40,80", help="a LongLive file's switch_frame_indices")


def add_generation_options(parser: ArgumentParser) -> None:
    """What `options_from` reads."""
    add = parser.add_argument
    add("--model", metavar="nano|nano-turbo|REPO|DIR", help="a Wan pipeline in diffusers' layout")
    add("--transformer", metavar="FILE", help="a safetensors or GGUF checkpoint, in the place of the model's")
    add("--adapter", metavar="DIR|REPO|none", help="default: the one that ships with the model, if any")
    add("--allow-other-base", action="store_true", default=None, help="use the adapter on a fine-tune of its base")
    add("--flat", action="store_true", default=None, help="the baseline: all events in one prompt, with no adapter")
    add("--lora", action="append", metavar="FILE[:SCALE]", help="a style LoRA in safetensors; may be repeated")
    add("--lora-2", action="append", metavar="FILE[:SCALE]", help="the same, for Wan2.2's low-noise expert")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from (default: the model's)")
    add("--height", type=int, help="in pixels (default: the model's)")
    add("--width", type=int, help="in pixels (default: the model's)")
    add("--num-frames", type=int, help="4n+1; the timeline is scaled to fill them (default: the timeline's length)")
    add("--steps", type=int, dest="num_inference_steps", metavar="N", help="denoising steps (default: the model's)")
    add("--guidance", type=float, dest="guidance_scale", metavar="SCALE", help="guidance scale (default: the model's)")
    add("--guidance-2", type=float, dest="guidance_scale_2", metavar="SCALE", help="for Wan2.2's low-noise expert")
    add("--shift", type=float, help="how far the steps lean towards high noise (default: the model's)")
    add("--sampler", metavar="NAME", help=f"unipc, euler, dpm++, renoise, or a schedule: {', '.join(SCHEDULES)}")
    add("--timesteps", metavar="1000,757,522", help="as they are, with no shift; for euler and renoise")
    add("--self-attention", choices=("auto", "dense", "windowed"), help="default: auto, by the take's length")
    add("--preset", choices=("exact", "fast"), help="fast: sparse attention and a step cache (default: exact)")
    add_device_option(parser)
    add(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="the transformer's (default: what suits the device)"
    )
    add("--offload", choices=OFFLOADS, help="each saves more GPU memory, and is slower (default: the first that fits)")
    add("--vae-tiling", action=BooleanOptionalAction, help="decode in tiles, in less memory")
    add(
        "--no-memory-check",
        action="store_false",
        dest="memory_check",
        help="start even if the request seems not to fit",
    )
    add(
        "--no-batch",
        action="store_false",
        dest="batch",
        help="make even toy sizes one at a time, so they repeat bit for bit",
    )
    add("--compile", action="store_true", help="compile the transformer's block first")
    add("--attention-backend", metavar="NAME", help="one of diffusers' (default: torch's choice)")
    add("--context-parallel", action=BooleanOptionalAction, help="all ranks work on each video (default: if it is one)")
    add("--resume", action="store_true", help="keep the videos that are already made as asked")
    add("--overwrite", action="store_true", help="replace videos that exist")


def run(arguments: Namespace) -> None:
    from mev_wan.generation.generate import plan_jobs, run_jobs

    options = options_from(arguments)
    run_jobs(plan_jobs(arguments.timelines, arguments.out, options), options, print_path)


def options_from(arguments: Namespace) -> "Options":
    from mev_wan.generation.generate import Options

    return Options.of({key: value for key, value in vars(arguments).items() if key in Options.model_fields})
