"""The host's side of the kernels: layouts, grids and buffers. Nothing here waits for the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_kernels.event.kernels import forward_kernel, key_grad_kernel, query_grad_kernel
from mev_kernels.event.reference import Gradients, Problem
from mev_kernels.tiles import Tile, tuned_tiles
from mev_kernels.triton_base import Launch, aligned, architecture_of, cdiv, packed

_MAX_TOKEN_STRIDE = 2**23  # offsets within a tile are 32-bit
_KEY_GRAD_PROGRAMS = 512  # a few for each of a large GPU's processors
_MIN_SHARE = 256  # queries in a split: with fewer, writing its partial dk and dv would cost more than it saves


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile


# Blocks of 32 keys waste little on captions of 20 to 80 tokens. Most tiles leave registers for a second
# program on a processor, so that one's loads overlap the other's products.
_CDNA = Tiles(Tile(128, 32, 4), Tile(64, 32, 4), Tile(32, 64, 8))
_HALF = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,  # the same registers and LDS
    "sm_80": Tiles(Tile(64, 32, 4), Tile(32, 32, 4), Tile(32, 32, 4, stages=2)),
    "sm_90": Tiles(Tile(128, 32, 4), Tile(64, 32, 4, registers=168), Tile(32, 64, 4, stages=3)),
}
_DEFAULT = Tiles(Tile(64, 16, 4), Tile(32, 16, 4), Tile(16, 32, 4))
_FLOAT32 = Tiles(Tile(32, 16, 4), Tile(16, 16, 8), Tile(16, 16, 4))  # IEEE products hold their operands in registers


def built_in_tiles(architecture: str, dtype: torch.dtype) -> Tiles:
    return _FLOAT32 if dtype == torch.float32 else _HALF.get(architecture, _DEFAULT)


def tiles_for(architecture: str, dtype: torch.dtype, head_dim: int) -> Tiles:
    tuned = tuned_tiles(architecture, dtype, head_dim)
    return Tiles(*(tuned.get(name) or tile for name, tile in built_in_tiles(architecture, dtype)._asdict().items()))


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    launch, out, lse = plan_forward(problem, architecture_of(problem.q.device))
    launch.run()
    return out, lse


def backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    launches, (dq, dk_parts, dv_parts) = plan_backward(problem, grad, out, lse, architecture_of(problem.q.device))
    for launch in launches:
        launch.run()
    return dq, dk_parts.sum(2).to(dq.dtype), dv_parts.sum(2).to(dq.dtype)


def plan_forward(problem: Problem, architecture: str, tiles: Tiles | None = None) -> tuple[Launch, Tensor, Tensor]:
    """The launch, and the output and log-sum-exp that it will fill. `tiles` replaces the architecture's own."""
    q, head_dim = problem.q, problem.q.shape[-1]
    tile = (tiles or tiles_for(architecture, q.dtype, head_dim)).forward
    out, lse = q.new_empty(q.shape), problem.empty_lse()
    arguments, options = (*_shared_arguments(problem), out, lse), _options(head_dim, tile, architecture)
    return Launch(forward_kernel, _query_tiles(problem, tile), arguments, options), out, lse


def plan_backward(
    problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, architecture: str, tiles: Tiles | None = None
) -> tuple[list[Launch], Gradients]:
    """The launches in order, and the dq and the parts of dk and dv that they will fill."""
    q, (batch, events, max_length, heads, head_dim) = problem.q, problem.k.shape
    _, query_tile, key_tile = tiles or tiles_for(architecture, q.dtype, head_dim)
    shared, grad, out, lse = _shared_arguments(problem), packed(grad), packed(out), lse.contiguous()
    # Count one block of keys for each caption, since its other blocks may be padding and do no work.
    splits = min(cdiv(_KEY_GRAD_PROGRAMS, batch * events * heads), cdiv(q.shape[1], _MIN_SHARE))
    dq, delta = q.new_empty(q.shape), torch.empty_like(lse)
    dk = lse.new_empty((batch, events, splits, max_length, heads, head_dim))
    dv = torch.empty_like(dk)
    query_grad = Launch(
        query_grad_kernel,
        _query_tiles(problem, query_tile),
        (*shared, grad, out, lse, delta, dq),
        _options(head_dim, query_tile, architecture),
    )
    key_grad = Launch(
        key_grad_kernel,
        batch * events * splits * heads * cdiv(max_length, key_tile.keys),
        (*shared, grad, lse, delta, dk, dv, splits),
        _options(head_dim, key_tile, architecture),
    )
    return [query_grad, key_grad], (dq, dk, dv)


def _shared_arguments(problem: Problem) -> tuple[Any, ...]:
    q, k, v, lengths, offset, bias, tokens_per_frame, token_offset = problem
    _, tokens, heads, head_dim = q.shape
    q = q if _readable_in_place(q) else packed(q)
    tables = lengths.long().contiguous(), None if offset is None else offset.contiguous(), bias.contiguous()
    strides = q.stride(0) // head_dim, q.stride(1) // head_dim
    sizes = tokens, heads, *bias.shape[1:], k.shape[2], tokens_per_frame, token_offset
    return q, packed(k), packed(v), *tables, *strides, *sizes


def _readable_in_place(q: Tensor) -> bool:
    """Whether the kernels can read q without a copy, as for a slice of the sequence or of a fused projection."""
    (batch_stride, token_stride, *inner), head_dim = q.stride(), q.shape[-1]
    in_rows = inner == [head_dim, 1] and batch_stride % head_dim == token_stride % head_dim == 0
    return in_rows and token_stride < _MAX_TOKEN_STRIDE and aligned(q)


def _query_tiles(problem: Problem, tile: Tile) -> int:
    (batch, tokens, heads, _), size = problem.q.shape, problem.tokens_per_frame
    frames = cdiv(problem.token_offset % size + tokens, size)
    return batch * frames * cdiv(min(size, tokens), tile.queries) * heads


@functools.cache
def _options(head_dim: int, tile: Tile, architecture: str) -> dict[str, int]:
    options = {
        "HEAD_DIM": head_dim,
        "BLOCK_D": max(16, 1 << (head_dim - 1).bit_length()),
        "BLOCK_M": tile.queries,
        "BLOCK_N": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages if head_dim > 32 else 1,  # Triton 3.6 spills when it pipelines narrow heads
    }
    if architecture.startswith("sm_"):
        options["maxnreg"] = tile.registers
    elif architecture.startswith("gfx9"):
        options["matrix_instr_nonkdim"] = 16  # 32×32 instructions would leave waves idle on tiles this small
    return options
