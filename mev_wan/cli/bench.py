"""Time the kernels and the model against their baselines, at your own shapes, or tune the kernels for this card."""

import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pkgutil import resolve_name
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from mev_wan.cli.options import add_device_option
from mev_wan.cli.tables import print_table
from mev_wan.diagnostics.bench.results import COLUMNS, LEGEND, OURS, Measurement, Trial, duration, table_rows
from mev_wan.errors import InputError
from mev_wan.runtime import pick_device

if TYPE_CHECKING:
    from mev_wan.diagnostics.bench.rig import Rig


class Case(NamedTuple):
    help: str
    contest: str = ""  # under mev_wan.diagnostics.bench
    whole_model: bool = False


CASES = {
    "op": Case("Time event attention against SDPA, FlexAttention and xformers.", "op:contest"),
    "layer": Case("Time TemporalCrossAttention against the same layer in plain torch.", "layer:contest"),
    "attention": Case("Time block-sparse self-attention against dense SDPA and FlexAttention.", "attention:contest"),
    "step": Case("Time a guided denoising step against stock diffusers'.", "steps:guided_step", True),
    "video": Case("Time a whole video, from text to mp4, against stock diffusers'.", "video:contest", True),
    "train": Case("Time a training step against diffusers with peft.", "steps:lora_step", True),
    "tune": Case("Time the kernels' tile sizes on this card, and keep the fastest for later runs."),
}


class Size(NamedTuple):
    help: str
    default: int  # Wan 1.3B's, at 480×832×81
    on_cpu: int | None = None  # for a whole model, which would take hours there at full size


SIZES = {
    "frames": Size("latent frames; 21 make a video of 81", 21, 5),
    "tokens_per_frame": Size("one for each 16×16 pixels; 480×832 has 1560", 1560, 16),
    "heads": Size("attention heads", 12),
    "head_dim": Size("channels in each head", 128),
    "events": Size("events in the timeline", 5, 3),
    "layers": Size("transformer blocks", 30, 2),
}
ASPECT = 480 / 832  # a frame's tokens are laid out as near to this shape as they divide
MAX_SIZE = 100_000
MAX_GRID = 1024  # Wan's RoPE tables hold this many frames, rows and columns


def add_arguments(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="case")
    for name, case in CASES.items():
        command = commands.add_parser(name, help=case.help, description=case.help)
        for key, size in SIZES.items():
            if (key != "layers" or case.whole_model) and (key, name) != ("events", "attention"):
                default = f"{size.default}{f'; {size.on_cpu} on a CPU' if case.whole_model and size.on_cpu else ''}"
                command.add_argument(_flag(key), type=int, metavar="N", help=f"{size.help} (default: {default})")
        rounds = 3 if case.whole_model or name == "attention" else 10
        command.add_argument("--rounds", type=int, default=rounds, metavar="N", help=f"timed turns (default: {rounds})")
        command.add_argument(
            "--dtype", choices=("float32", "bfloat16", "float16"), help="(default: half on a GPU, else float32)"
        )
        add_device_option(command)
        command.set_defaults(backward=False, compile=False)
        if name in ("op", "layer", "attention"):
            command.add_argument("--backward", action="store_true", help="time the backward pass too")
        if name != "tune":
            text = "let contenders that need torch.compile take part (default: on a GPU)"
            command.add_argument("--compile", action=BooleanOptionalAction, default=None, help=text)


def run(arguments: Namespace) -> int:
    for key in (*SIZES, "rounds"):
        if (value := getattr(arguments, key, None)) is not None and not 1 <= value <= MAX_SIZE:
            raise InputError(f"{_flag(key)} must be from 1 to {MAX_SIZE:,}, not {value}")
    if (arguments.head_dim or 0) % 2:
        raise InputError(f"--head-dim must be even, since channels rotate in pairs, not {arguments.head_dim}")
    trial, rig = _set_up(arguments)
    if arguments.case == "tune":
        return _tune(trial, rig)

    from mev_wan.diagnostics.bench.timing import run_trial

    _print_setting(trial, rig)
    measurement = run_trial(resolve_name(f"mev_wan.diagnostics.bench.{CASES[trial.case].contest}"), trial, rig)
    if measurement.reason:
        raise InputError(f"these sizes cannot be set up: {measurement.reason}")
    _print_table(measurement)
    print(measurement.note, LEGEND, sep="\n")
    return int(any(each.wrong or not each.seconds for each in measurement.timings if each.name == OURS))


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _set_up(arguments: Namespace) -> "tuple[Trial, Rig]":
    import torch

    from mev_wan.diagnostics.bench.rig import Rig, Widths

    device, case = pick_device(arguments.device), CASES[arguments.case]
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device {device}: benchmarks run on a CPU, or on an NVIDIA or AMD GPU")
    small = case.whole_model and device.type == "cpu"
    frames, tokens, heads, head_dim, events, layers = (
        getattr(arguments, key, None) or (small and size.on_cpu) or size.default for key, size in SIZES.items()
    )
    divisors = [n for n in range(1, tokens + 1) if tokens % n == 0]
    rows = min(divisors, key=lambda n: abs(math.log(n / (tokens // n) / ASPECT)))
    if case.whole_model and max(frames, rows, tokens // rows) > MAX_GRID:
        grid = f"{frames} frames of {rows}×{tokens // rows} tokens"
        raise InputError(f"Wan takes at most {MAX_GRID} frames, rows and columns, not {grid}")
    trial = Trial(
        case=arguments.case,
        frames=4 * frames - 3,
        height=16 * rows,
        width=16 * tokens // rows,
        events=events,
        layers=layers,
        backward=arguments.backward,
        compiled=device.type == "cuda" if arguments.compile is None else arguments.compile,
        warmups=1 if arguments.case == "video" else 2,  # a video is many calls already
        repeats=arguments.rounds,
    )
    wan = Widths()
    widths = Widths(heads, head_dim, ffn=wan.ffn * heads * head_dim // wan.dim)
    return trial, Rig(device, widths, getattr(torch, arguments.dtype) if arguments.dtype else None)


def _tune(trial: Trial, rig: "Rig") -> int:
    from mev_kernels.event.op import triton_obstacle
    from mev_kernels.tiles import tiles_file

    if obstacle := triton_obstacle(rig.randn(1, 1, 1, rig.widths.head_dim)):
        raise InputError(f"tuning is for the Triton back end, on an NVIDIA or AMD GPU; here {obstacle}")
    if (path := tiles_file()) is None:
        raise InputError("MEV_KERNELS_TILES is empty, so tuned tiles have nowhere to go; unset it, or name a file")

    import torch

    from mev_wan.diagnostics.bench import tune

    tune.read_tuned(path)  # a file that cannot be added to should fail now, and not after minutes of compiling
    path.parent.mkdir(parents=True, exist_ok=True)
    _print_setting(trial, rig)
    chosen = {}
    try:
        for choice in tune.choose_tiles(trial, rig):
            _print_table(choice.measurement)
            print(f"{choice.kernel}: {tune.describe(choice.tile)}, at {choice.gain:.2f}× the built-in tile's speed")
            chosen[choice.kernel] = choice.tile
    except torch.OutOfMemoryError:
        raise InputError("these sizes do not fit on the card; give fewer --frames") from None
    tune.keep_tiles(path, rig, chosen)
    print(f"Kept in {path}. Later runs use them for this architecture, dtype, head size and version of Triton.")
    return 0


def _print_setting(trial: Trial, rig: "Rig") -> None:
    from mev_wan.diagnostics.bench.rig import describe_machine

    machine, dtype = describe_machine(rig), str(rig.dtype).removeprefix("torch.")
    sizes = f"{trial.latent_frames} frames of {trial.tokens_per_frame} tokens, "
    sizes += f"{rig.widths.heads} heads of {rig.widths.head_dim}"
    if trial.case != "attention":
        sizes += f", {trial.events} events"
    if CASES[trial.case].whole_model:
        sizes += f", {trial.layers} layers, a video of {trial.height}×{trial.width}×{trial.frames}"
    if trial.backward:
        sizes += ", with backward"
    print(f"{machine.hardware}; {machine.software}\n{trial.case} in {dtype}: {sizes}", flush=True)


def _print_table(measurement: Measurement) -> None:
    print_table(COLUMNS, table_rows(measurement.timings))
    if staged := [timing for timing in measurement.timings if timing.seconds and timing.stages]:
        times = [[each.label, *(duration(median(rounds)) for rounds in each.stages.values())] for each in staged]
        print_table(("contender", *staged[0].stages), times)
    for timing in measurement.timings:
        if timing.reason:
            print(f"Not measured: {timing.label}: {timing.reason}")
