"""The host's side of the kernels: layouts, tiles and buffers. Nothing here waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mev_kernels.sparse.kernels import attention_kernel, pool_kernel
from mev_kernels.sparse.reference import Shape, block_count
from mev_kernels.tiles import Tile, tuned_tiles
from mev_kernels.triton_base import Launch, aligned, architecture_of, cdiv, has_descriptors, packed

# For blocks of up to 64 queries, and for larger ones. Only sm_90's were chosen by timing, on a sketch of this kernel.
TILE_NAMES = "sparse_small_blocks", "sparse_large_blocks"
_HALF = {"sm_90": (Tile(64, 64, 4, 3, 160), Tile(128, 64, 4, 2)), "sm_80": (Tile(64, 64, 4, 2), Tile(128, 64, 8, 3))}


def built_in_tiles(architecture: str, dtype: torch.dtype) -> dict[str, Tile]:
    """IEEE products in float32 hold their operands in registers, so their tiles are small."""
    tiles = [Tile(32, 16, 8)] * 2 if dtype == torch.float32 else _HALF.get(architecture, [Tile(64, 64, 4, 2)] * 2)
    return dict(zip(TILE_NAMES, tiles, strict=True))


def attend(
    q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, queries: Shape, keys: Shape,
    added: Tensor | None = None, factor: Tensor | None = None, tile: Tile | None = None,
) -> Tensor:  # fmt: skip
    (batch, heads, count, top), head_dim, architecture = kept.shape, q.shape[-1], architecture_of(q.device)
    tiles = built_in_tiles(architecture, q.dtype) | tuned_tiles(architecture, q.dtype, head_dim)
    tile = tile or tiles[TILE_NAMES[math.prod(queries) > 64]]
    block_m, block_n = min(tile.queries, _padded(math.prod(queries))), min(tile.keys, _padded(math.prod(keys)))
    out, sources, axes = q.new_empty(q.shape), [_strided(k), _strided(v)], 0
    if has_descriptors(architecture) and (block_n, _padded(head_dim)) == (math.prod(keys), head_dim):
        axes = 1 if math.prod((*grid[1:], *keys[1:])) == 1 else 3
        for source in sources:
            boxes = source[0].view(batch, *grid[:axes], -1)
            source[0] = TensorDescriptor.from_tensor(boxes, [1, *keys[:axes], head_dim])
    arguments = (
        *(*_strided(q), *sources[0], *sources[1], *_strided(out)),
        *(x if x is None else packed(x) for x in (kept, added, factor)),
        *(heads, count, block_count(grid, keys), top, grid[0], tuple(grid[1:]), tuple(queries), tuple(keys)),
        *(head_dim, _padded(head_dim), block_m, block_n, axes),
    )
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    options |= {"maxnreg": tile.registers} if architecture.startswith("sm_") else {"matrix_instr_nonkdim": 16}
    Launch(attention_kernel, batch * heads * count * cdiv(math.prod(queries), block_m), arguments, options).run()
    return out


def pool(x: Tensor, grid: Shape, block: Shape) -> Tensor:
    (batch, _, heads, head_dim), count = x.shape, block_count(grid, block)
    means = x.new_empty((batch, heads, count, head_dim), dtype=torch.float32)
    sizes = heads, count, grid[0], tuple(grid[1:]), tuple(block), head_dim, _padded(head_dim), _padded(math.prod(block))
    Launch(pool_kernel, batch * heads * count, (*_strided(x), means, *sizes), {}).run()
    return means


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _strided(x: Tensor) -> list[Any]:
    """x and its first two strides. A slice of a fused projection, of the heads or of the tokens is not copied."""
    (_, tokens, heads, head_dim), (batch, step, *inner) = x.shape, x.stride()
    in_rows = inner == [head_dim, 1] and batch % head_dim == step % head_dim == 0 and aligned(x)
    if not (in_rows and heads * head_dim <= step and tokens * step <= batch):
        x = x.clone(memory_format=torch.contiguous_format)
    return [x, *x.stride()[:2]]
