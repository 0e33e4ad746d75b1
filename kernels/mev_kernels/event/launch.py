"""The host's side of the kernels: layouts, grids and buffers. Nothing here waits for the device."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mev_kernels.event import kernels
from mev_kernels.event.reference import Gradients, Problem
from mev_kernels.tiles import Tile, tuned_tiles
from mev_kernels.triton_base import MAX_PROGRAMS, Launch, architecture_of, cdiv, empty_like, packed

_PROGRAMS = 264  # two for each of a large GPU's processors: frames are split into runs to have this many
_MIN_SHARE = 256  # queries in a run: with fewer, packing its keys would cost more than the split saves
# A run needs room for all the keys, since the host does not know which are in reach. Past this, runs take turns.
_PACKED_BYTES = 2**29
_PACK, _UNPACK = Tile(0, 32, 8), Tile(0, 8, 4, registers=48)  # they hold no queries

# The sizes for sm_90 in half precision were timed in a prototype. The rest were chosen to spill few registers, or none.
_CDNA = {"streaming": Tile(128, 32, 8), "backward": Tile(16, 64, 8)}
_HALF = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,  # the same registers and LDS
    "sm_80": {"streaming": Tile(64, 32, 4, stages=2), "backward": Tile(16, 128, 8, stages=2)},
    "sm_90": {"streaming": Tile(64, 32, 4, stages=2, registers=128), "backward": Tile(64, 128, 8, stages=3)},
}
_NVIDIA = {"streaming": Tile(64, 32, 4, stages=2), "backward": Tile(16, 64, 8, stages=2)}
_DEFAULT = {"streaming": Tile(64, 16, 4), "backward": Tile(16, 32, 8)}
_FLOAT32 = {"streaming": Tile(32, 16, 8), "backward": Tile(16, 16, 8)}  # IEEE products hold operands in registers
_RESIDENT = Tile(64, 64, 4, stages=3)
_ROOM_FOR_RESIDENT = ("sm_90", "sm_100", "interpreter")  # tensor descriptors, and shared memory for two programs


def built_in_tiles(architecture: str, dtype: torch.dtype, head_dim: int) -> dict[str, Tile]:
    """For the kernels that can run. Through pointers, resident keys are hardly faster than streamed ones."""
    if dtype == torch.float32:
        return _FLOAT32
    resident = architecture in _ROOM_FOR_RESIDENT and head_dim in (64, 128)
    usual = _HALF.get(architecture, _NVIDIA if architecture.startswith("sm_") else _DEFAULT)
    return usual | ({"resident": _RESIDENT} if resident else {})


def forward(problem: Problem, for_backward: bool = True, tiles: dict[str, Tile] | None = None) -> tuple[Tensor, Tensor]:
    """The result, and a log-sum-exp that is filled only `for_backward`. `tiles` replaces the architecture's own."""
    problem, runs, architecture = _plan(problem)
    q, (batch, events, max_length, heads, head_dim) = problem.q, problem.k.shape
    out, lse, tiles, slots = empty_like(q), problem.empty_lse(), tiles or _tiles(architecture, q), events * max_length
    # A descriptor clips a tile at the end of a run only if all runs are equally long.
    resident = tiles.get("resident") if runs.per_sample * runs.share == q.shape[1] else None
    for count, _, scratch in _packed_runs(problem, runs, architecture):
        shared = lse if for_backward else None, *scratch, heads, slots
        if resident:
            shape = [batch * runs.per_sample, runs.share, heads * head_dim]
            layout = shape, [shape[1] * shape[2], shape[2], 1], [1, resident.queries, head_dim]
            arguments = TensorDescriptor(q, *layout), TensorDescriptor(out, *layout), *shared, runs.share
            options = _options(head_dim, resident, architecture, limit_registers=False)
            Launch(kernels.resident_kernel, count * heads, arguments, options).run()
        if not resident or slots > resident.keys * 3 // 2:
            options = _options(head_dim, tiles["streaming"], architecture)
            per_run = cdiv(runs.share, options["BLOCK_M"])
            Launch(kernels.streaming_kernel, count * per_run * heads, (q, out, *shared, per_run), options).run()
    return out, lse


def backward(
    problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, timing: bool, tiles: dict[str, Tile] | None = None
) -> Gradients:
    problem, runs, architecture = _plan(problem)
    q, (batch, events, max_length, heads, head_dim), frames = problem.q, problem.k.shape, problem.bias.shape[1]
    tile, slots = (tiles or _tiles(architecture, q))["backward"], events * max_length
    dq, parts = empty_like(q), heads * cdiv(max_length, _UNPACK.keys)
    dtype = q.dtype if runs.at_once == batch * runs.per_sample else torch.float32  # several launches add to them
    dk, dv = (empty_like(x, dtype=dtype) for x in (problem.k, problem.v))
    dkey_bias = dtiming = None
    if timing:
        dkey_bias = lse.new_empty(runs.at_once, heads, slots)
        dtiming = lse.new_zeros(batch, frames, runs.splits, events, parts, 2)
        tile = tile._replace(queries=max(tile.queries // 2, 16))  # leaves registers for one more sum
    by_query, sizes = (q, packed(grad), packed(out), lse.contiguous(), dq), (heads, frames, events, max_length)
    attending = _options(head_dim, tile, architecture)
    unpacking = _options(head_dim, _UNPACK, architecture, limit_registers=architecture == "sm_90" and not timing)
    for count, first, scratch in _packed_runs(problem, runs, architecture):
        Launch(kernels.backward_kernel, count * heads, (*by_query, *scratch, dkey_bias, heads, slots), attending).run()
        place = runs.splits, runs.per_sample, first, first + count, problem.token_offset // problem.tokens_per_frame
        arguments = problem.k, *problem[3:6], scratch[0], dkey_bias, dk, dv, dtiming, *sizes, *place
        Launch(kernels.unpack_kernel, batch * events * parts, arguments, unpacking).run()
    grads = [dq, dk, dv] if dtype == q.dtype else [dq, dk.to(q.dtype), dv.to(q.dtype)]
    return grads if dtiming is None else [*grads, dtiming.sum((2, 4))]


class _Runs(NamedTuple):
    share: int  # the most queries in one
    splits: int  # of a frame
    per_sample: int
    at_once: int


def _plan(problem: Problem) -> tuple[Problem, _Runs, str]:
    """The problem as the kernels read it, its division into runs, and the device's architecture."""
    q, k, v, lengths, offset, bias, *place = problem
    timing = lengths.long().contiguous(), None if offset is None else offset.contiguous(), bias.contiguous()
    laid_out = Problem._make((packed(q), packed(k), packed(v), *timing, *place))
    return laid_out, _split(q.shape[1], k.shape, k.nbytes, *place), architecture_of(q.device)


@functools.lru_cache(256)
def _split(tokens: int, keys: torch.Size, key_bytes: int, size: int, token_offset: int) -> _Runs:
    batch, events, _, heads, _ = keys
    if batch * tokens >= 2**31:
        raise ValueError(f"{batch * tokens} tokens are too many for the Triton kernels: split the batch.")
    frames, longest = cdiv(token_offset % size + tokens, size), min(size, tokens)
    most = max(min(_PROGRAMS // (batch * frames * heads), longest // _MIN_SHARE), 1)
    splits = next((count for count in range(most, most // 2, -1) if longest % count == 0), most)
    share = cdiv(longest, splits)
    fit = min(_PACKED_BYTES * batch // (2 * key_bytes), (MAX_PROGRAMS - 1) // (heads * max(events, cdiv(share, 16))))
    return _Runs(share, splits, frames * splits, min(max(fit, 1), kernels.MAX_RUNS.value, batch * frames * splits))


def _packed_runs(problem: Problem, runs: _Runs, architecture: str) -> Iterator[tuple[int, int, tuple[Tensor, ...]]]:
    """Packs as many runs as fit, and yields their number, the first one's index and the buffers, until none is left."""
    q, k, _, _, _, bias, size, token_offset = problem
    (batch, events, max_length, heads, head_dim), step = k.shape, kernels.BIAS_STEP.value
    scratch = (
        k.new_empty(runs.at_once, heads, 2, events * max_length, head_dim),
        bias.new_empty(runs.at_once, cdiv(events * max_length, step) * step),
        bias.new_empty(runs.at_once, 4, dtype=torch.int32),
    )
    sizes = heads, bias.shape[1], events, max_length, runs.splits, runs.per_sample
    options = _options(head_dim, _PACK, architecture, limit_registers=False)
    for first in range(0, batch * runs.per_sample, runs.at_once):
        count = min(runs.at_once, batch * runs.per_sample - first)
        arguments = *problem[1:6], *scratch, *sizes, first, q.shape[1], size, token_offset, runs.share
        Launch(kernels.pack_kernel, count * events * heads, arguments, options).run()
        yield count, first, scratch


def _tiles(architecture: str, q: Tensor) -> dict[str, Tile]:
    setting = architecture, q.dtype, q.shape[-1]
    tuned = tuned_tiles(*setting)
    return {name: tuned.get(name, tile) for name, tile in built_in_tiles(*setting).items()}


@functools.cache
def _options(head_dim: int, tile: Tile, architecture: str, limit_registers: bool = True) -> dict[str, int]:
    options = {
        "HEAD_DIM": head_dim,
        "BLOCK_N": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages if head_dim > 32 else 1,  # Triton 3.6 spills when it pipelines narrow heads
    }
    if tile.queries:
        options["BLOCK_M"] = tile.queries
    if architecture.startswith("sm_") and limit_registers:
        options["maxnreg"] = tile.registers
    elif architecture.startswith("gfx9"):
        options["matrix_instr_nonkdim"] = 16  # 32×32 instructions would leave waves idle on tiles this small
    return options
