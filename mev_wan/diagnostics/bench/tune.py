"""Timing the event kernels' tile sizes on this card, and keeping the fastest for later runs."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mev_kernels.check import TOLERANCE, attend, ragged_problem
from mev_kernels.event import launch, tiles
from mev_kernels.event.reference import Problem
from mev_kernels.event.tiles import Tile, Tiles
from mev_kernels.triton_base import architecture_of
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload, tensor_workload
from mev_wan.diagnostics.bench.results import Measurement, Timing, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.diagnostics.bench.timing import measure, relative_error
from mev_wan.errors import InputError
from mev_wan.files.atomic import write_text

BUILT_IN = "built-in"
LEAST_GAIN = 1.03  # a smaller gain over the built-in tile may be noise
CANDIDATES = {
    kernel: [Tile(*sizes) for sizes in product(queries, keys, (4, 8), (1, 2))]
    for kernel, queries, keys in (
        ("forward", (32, 64, 128), (16, 32, 64)),
        ("query_grad", (32, 64, 128), (16, 32, 64)),
        ("key_grad", (16, 32, 64), (32, 64, 128)),
    )
}


class Choice(NamedTuple):
    kernel: str
    tile: Tile
    gain: float  # the built-in tile's device time over this one's
    measurement: Measurement


def describe(tile: Tile) -> str:
    return f"{tile.queries}×{tile.keys}, {tile.warps} warps, {tile.stages} stage{'s' * (tile.stages > 1)}"


def choose_tiles(trial: Trial, rig: Rig) -> Iterator[Choice]:
    """For each of the three kernels, the fastest tile that also gives right results."""
    built_in = tiles.built_in_tiles(architecture_of(rig.device), rig.dtype)
    problem = inputs.op_problem(trial, rig)
    for kernel in Tiles._fields:
        candidates = list(dict.fromkeys([getattr(built_in, kernel), *CANDIDATES[kernel]]))
        choices = [built_in._replace(**{kernel: tile}) for tile in candidates]
        grad = torch.randn_like(problem.q)
        contenders = [
            Contender(
                describe(tile), partial(_workload, problem, grad, choice, kernel), BUILT_IN * (choice == built_in)
            )
            for tile, choice in zip(candidates, choices, strict=True)
        ]
        contest = Contest(contenders, partial(_expected, problem, grad, kernel))
        measurement = measure(contest, trial, rig)
        usual, *_ = timings = measurement.timings
        allowed = 2 * TOLERANCE[rig.dtype]  # the portable path, which they are compared with, rounds too
        right = [(t, c) for t, c in zip(timings, choices, strict=True) if t.seconds and (t.error or 0) <= allowed]
        right.sort(key=lambda pair: _seconds(pair[0]) / (LEAST_GAIN if pair[0] is usual else 1))
        winner = next((pair for pair in right if _handles_hard_cases(pair[1], kernel, rig)), None)
        if winner is None:
            cause = usual.reason or "its results are wrong"
            raise InputError(f"no tile of the {kernel} kernel works here ({cause}); run `mev-wan doctor`")
        gain = _seconds(usual) / _seconds(winner[0]) if usual.seconds else float("inf")
        yield Choice(kernel, getattr(winner[1], kernel), gain, measurement)


def read_tuned(path: Path) -> dict[str, Tiles]:
    try:
        return tiles.read_tiles(path)
    except ValueError as error:
        raise InputError(str(error)) from None


def keep_tiles(path: Path, rig: Rig, chosen: Tiles) -> None:
    """Add to the file, whose entries for other cards, dtypes and head sizes stay."""
    kept = read_tuned(path) | {tiles.tuning_key(architecture_of(rig.device), rig.dtype, rig.widths.head_dim): chosen}
    entries = {key: {name: tile._asdict() for name, tile in each._asdict().items()} for key, each in kept.items()}
    write_text(path, json.dumps({"format_version": 1, "tiles": entries}, indent=1) + "\n")
    tiles.tiles_for.cache_clear()


def _seconds(timing: Timing) -> float:
    return timing.device_median if timing.device_seconds else timing.median


def _workload(problem: Problem, grad: Tensor, choice: Tiles, kernel: str) -> Workload:
    """One kernel's launch, after those whose results it reads have run once."""
    architecture = architecture_of(problem.q.device)
    forward, out, lse = launch.plan_forward(problem, architecture, choice)
    backward, (dq, dk_parts, dv_parts) = launch.plan_backward(problem, grad, out, lse, architecture, choice)
    *earlier, timed = [forward, *backward][: Tiles._fields.index(kernel) + 1]
    for each in earlier:
        each.run()
    results = {"forward": [out], "query_grad": [dq], "key_grad": [dk_parts, dv_parts]}[kernel]

    def run() -> Outputs:
        timed.run()
        return [x.sum(2) for x in results] if kernel == "key_grad" else results

    return Workload(run, timed.arguments)


def _expected(problem: Problem, grad: Tensor, kernel: str, backend: str = "sdpa") -> Outputs:
    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(problem._replace(q=q, k=k, v=v), backend)

    out, dq, dk, dv = tensor_workload(call, problem[:3], [grad]).run()
    return {"forward": [out], "query_grad": [dq], "key_grad": [dk, dv]}[kernel]


def _handles_hard_cases(choice: Tiles, kernel: str, rig: Rig) -> bool:
    """Queries cut in mid-frame, and no rotation: text attention has none, and so compiles the tile a second time."""
    make = partial(ragged_problem, rig.device, rig.dtype, batch=1, head_dim=rig.widths.head_dim, trim=(5, 3))
    for rotation in (True, False):
        problem = make(tokens_per_frame=300 if rig.on_gpu else 9, rotation=rotation)
        grad = torch.randn_like(problem.q)
        try:
            results = _workload(problem, grad, choice, kernel).run()
        except Exception:  # compilers and drivers raise all sorts, and the next tile may do
            return False
        if relative_error(results, _expected(problem, grad, kernel, "reference")) > 2 * TOLERANCE[rig.dtype]:
            return False
    return True
