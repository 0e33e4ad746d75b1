"""Timing the kernels' tile sizes on this card, and keeping the fastest for later runs."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_kernels import tiles
from mev_kernels.check import TOLERANCE, ragged_problem, worst_error
from mev_kernels.event import launch
from mev_kernels.event.reference import Problem
from mev_kernels.sparse import launch as sparse
from mev_kernels.tiles import Tile
from mev_kernels.triton_base import architecture_of
from mev_wan.diagnostics.bench import attention, inputs, op
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import Measurement, Timing, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.timing import measure
from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text

BUILT_IN = "built-in"
LEAST_GAIN = 1.03  # a smaller gain over the built-in tile may be noise
CANDIDATES = {
    kernel: [Tile(*sizes) for sizes in product(queries, keys, (4, 8), stages)]
    for kernel, queries, keys, stages in (
        ("resident", (64, 128), (64,), (2, 3, 4)),
        ("streaming", (32, 64, 128), (16, 32, 64), (1, 2)),
        ("backward", (16, 32, 64), (32, 64, 128), (1, 3)),
    )
}
SPARSE_CANDIDATES = [Tile(*sizes) for sizes in product((32, 64, 128), (32, 64), (4, 8), (1, 2, 3))]


class Choice(NamedTuple):
    kernel: str
    tile: Tile
    gain: float  # the built-in tile's device time over this one's
    measurement: Measurement


def describe(tile: Tile) -> str:
    return f"{tile.queries}×{tile.keys}, {tile.warps} warps, {tile.stages} stage{'s' * (tile.stages > 1)}"


def choose_tiles(trial: Trial, rig: Rig) -> Iterator[Choice]:
    """For each kernel, the fastest tile that also gives right results."""
    yield from _event_tiles(trial, rig)
    yield from _sparse_tiles(trial, rig)


def fastest_tile(
    kernel: str,
    candidates: Sequence[Tile],
    workload: Callable[[Tile], Workload],
    expected: Callable[[], Outputs],
    handles_hard_cases: Callable[[Tile], bool],
    trial: Trial,
    rig: Rig,
) -> Choice:
    """Time each candidate, of which the first is the built-in tile. `expected` gives the portable path's results."""
    candidates = list(dict.fromkeys(candidates))
    contenders = [
        Contender(describe(tile), partial(workload, tile), BUILT_IN * (tile == candidates[0])) for tile in candidates
    ]
    measurement = measure(Contest(contenders, expected), trial, rig)
    usual, *_ = timings = measurement.timings
    allowed = 2 * TOLERANCE[rig.dtype]  # in float32 on a GPU, the portable path rounds as much as they do
    right = [(t, c) for t, c in zip(timings, candidates, strict=True) if t.seconds and (t.error or 0) <= allowed]
    right.sort(key=lambda pair: _seconds(pair[0]) / (LEAST_GAIN if pair[0] is usual else 1))
    winner = next((pair for pair in right if handles_hard_cases(pair[1])), None)
    if winner is None:
        cause = usual.reason or "its results are wrong"
        raise InputError(f"no tile of the {kernel} kernel works here ({cause}); run `mev-wan doctor`")
    gain = _seconds(usual) / _seconds(winner[0]) if usual.seconds else float("inf")
    return Choice(kernel, winner[1], gain, measurement)


def read_tuned(path: Path) -> dict[str, dict[str, Tile]]:
    try:
        return tiles.read_tiles(path)
    except ValueError as error:
        raise InputError(str(error)) from None


def keep_tiles(path: Path, rig: Rig, chosen: dict[str, Tile]) -> None:
    """Add to the file, whose entries for other kernels, cards, dtypes and head sizes stay."""
    kept = read_tuned(path)
    kept.setdefault(tiles.tuning_key(architecture_of(rig.device), rig.dtype, rig.widths.head_dim), {}).update(chosen)
    entries = {key: {name: tile._asdict() for name, tile in each.items()} for key, each in kept.items()}
    write_text(path, json.dumps({"format_version": tiles.FORMAT_VERSION, "tiles": entries}, indent=1) + "\n")
    tiles.tuned_tiles.cache_clear()


def _seconds(timing: Timing) -> float:
    return timing.device_median if timing.device_seconds else timing.median


def _sparse_tiles(trial: Trial, rig: Rig) -> Iterator[Choice]:
    built_in = sparse.built_in_tiles(architecture_of(rig.device), rig.dtype)
    for (kernel, usual), problem in zip(built_in.items(), attention.problems(trial, rig).values(), strict=True):
        q, kept = problem[0], problem[3]  # VSA and SLA add a second branch, so that is the kernel to time
        workload = partial(_sparse_workload, (*problem, q, q.new_zeros(*kept.shape[:3], q.shape[-1])))
        fitting = [tile for tile in SPARSE_CANDIDATES if tile.queries <= math.prod(problem[5])]
        expected = partial(attention.reference, problem, None)
        yield fastest_tile(kernel, [usual, *fitting], workload, expected, lambda tile: True, trial, rig)


def _sparse_workload(arguments: tuple[Any, ...], tile: Tile) -> Workload:
    arguments = *arguments, tile
    return Workload(lambda: [sparse.attend(*arguments)], arguments)


def _event_tiles(trial: Trial, rig: Rig) -> Iterator[Choice]:
    problem = inputs.op_problem(trial, rig)
    grad = torch.randn_like(problem.q)
    for kernel, built_in in launch.built_in_tiles(architecture_of(rig.device), rig.dtype, grad.shape[-1]).items():
        workload, expected = partial(_workload, problem, grad, kernel), partial(_expected, problem, grad, kernel)
        hard_cases = partial(_handles_hard_cases, kernel, rig)
        yield fastest_tile(kernel, [built_in, *CANDIDATES[kernel]], workload, expected, hard_cases, trial, rig)


def _workload(problem: Problem, grad: Tensor, kernel: str, tile: Tile, for_backward: bool = False) -> Workload:
    """The whole pass that `kernel` belongs to."""
    chosen = launch.built_in_tiles(architecture_of(grad.device), grad.dtype, grad.shape[-1]) | {kernel: tile}
    if kernel == "streaming":
        chosen.pop("resident", None)  # it would take the work
    if kernel != "backward":
        return Workload(lambda: launch.forward(problem, for_backward, chosen)[:1], problem)
    out, lse = launch.forward(problem, True, chosen)
    return Workload(partial(launch.backward, problem, grad, out, lse, False, chosen), (problem, grad, out, lse))


def _expected(problem: Problem, grad: Tensor, kernel: str) -> Outputs:
    return op.reference(problem, [grad])[1:] if kernel == "backward" else op.reference(problem, None)


def _handles_hard_cases(kernel: str, rig: Rig, tile: Tile) -> bool:
    """Whole frames with few keys, then a slice with many. Both as in training, which compiles the tile again."""
    make = partial(ragged_problem, rig.device, rig.dtype, batch=1, head_dim=rig.widths.head_dim)
    size, few, many = (300, 37, 150) if rig.on_gpu else (9, 5, 20)  # the interpreter is slow
    for max_length, trim in ((few, (0, 0)), (many, (5, 3))):
        problem = make(tokens_per_frame=size, max_length=max_length, trim=trim)
        grad = torch.randn_like(problem.q)
        try:
            results = _workload(problem, grad, kernel, tile, for_backward=True).run()
        except Exception:  # compilers and drivers raise all sorts, and the next tile may do
            return False
        if worst_error(results, _expected(problem, grad, kernel)) > 2 * TOLERANCE[rig.dtype]:
            return False
    return True
