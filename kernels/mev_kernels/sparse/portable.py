"""The op in plain torch: it gathers the kept keys of a few query blocks at a time, and calls SDPA on them."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mev_kernels.backends import accumulation_dtype
from mev_kernels.sparse.reference import Shape, block_count

_CPU_GATHER, _GPU_GATHER = 2**20, 2**27  # numbers gathered at once: within a CPU's cache, and enough to fill a GPU
_MASKED = -3e4  # finite, so that a query with no keys gets the padding's values, which are zero


def attend(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, queries: Shape, keys: Shape) -> Tensor:
    query_blocks, key_blocks, value_blocks = _split(q, grid, queries), _split(k, grid, keys), _split(v, grid, keys)
    for rows, index, bias in _chunks(q, kept, grid, keys):  # each result replaces its queries
        inputs = query_blocks[rows], key_blocks.index_select(0, index), value_blocks.index_select(0, index)
        query_blocks[rows] = _attend(bias, *inputs)
    return _merge(query_blocks, q, grid, queries)


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, queries: Shape, keys: Shape
) -> list[Tensor]:
    """Each chunk attends again, since keeping the gathered keys would take memory that grows as N²."""
    query_blocks, key_blocks, value_blocks = _split(q, grid, queries), _split(k, grid, keys), _split(v, grid, keys)
    grads, (dk, dv) = _split(grad, grid, queries), q.new_zeros(2, *key_blocks.shape, dtype=accumulation_dtype(q.dtype))
    for rows, index, bias in _chunks(q, kept, grid, keys):
        inputs = query_blocks[rows], key_blocks.index_select(0, index), value_blocks.index_select(0, index)
        grads[rows], *parts = torch.func.vjp(partial(_attend, bias), *inputs)[1](grads[rows])
        for total, part in zip((dk, dv), parts, strict=True):
            total.index_add_(0, index, part.to(total.dtype))
    return [_merge(grads, q, grid, queries), _merge(dk, k, grid, keys), _merge(dv, v, grid, keys)]


def pool(x: Tensor, grid: Shape, block: Shape) -> Tensor:
    """The mean of each block's tokens: [B,H,blocks,d], in at least float32."""
    sums = _split(x, grid, block).sum(1, dtype=accumulation_dtype(x.dtype)).unflatten(0, (len(x), x.shape[2], -1))
    return sums[:, :, :-1] / (members(grid, block, x.device)[:-1] < x.shape[1]).sum(1, keepdim=True)


def members(grid: Shape, block: Shape, device: torch.device) -> Tensor:
    """The tokens of each block, and last an empty block: [blocks + 1, size], with N for padding."""
    count, (t, y, x) = math.prod(grid), block
    tokens = torch.arange(count, device=device).view(*grid)
    tokens = pad(tokens, (0, -grid[2] % x, 0, -grid[1] % y, 0, -grid[0] % t), value=count)
    return pad(tokens.unfold(0, t, t).unfold(1, y, y).unfold(2, x, x).reshape(-1, t * y * x), (0, 0, 0, 1), value=count)


def _attend(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.view(len(q), 1, -1, x.shape[-1]) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):  # a backward pass may run in another region than its forward
        return scaled_dot_product_attention(q[:, None], k, v, bias.view(len(q), 1, 1, -1))[:, 0]


def _chunks(q: Tensor, kept: Tensor, grid: Shape, keys: Shape) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some query blocks, their key blocks and those keys' bias. Both kinds of block are rows of `_split`'s result."""
    (count, top), key_count = kept.shape[2:], block_count(grid, keys)
    kept = kept.where((kept >= 0) & (kept < key_count), key_count).reshape(-1, top)
    bias = (members(grid, keys, q.device) == q.shape[1]).to(q.dtype) * _MASKED
    step = max(1, (_CPU_GATHER if q.is_cpu else _GPU_GATHER) // (top * math.prod(keys) * q.shape[-1]))
    for rows in torch.arange(len(kept), device=q.device).split(min(step, 2**15)):  # a GPU's SDPA limits the batch
        head, chosen = rows // count, kept[rows]
        yield rows + head, (chosen + head[:, None] * (key_count + 1)).flatten(), bias[chosen]


def _split(x: Tensor, grid: Shape, block: Shape) -> Tensor:
    """[B,N,H,d] to [B·H·(blocks + 1), size, d], padded with zeros."""
    return pad(x.transpose(1, 2), (0, 0, 0, 1))[:, :, members(grid, block, x.device)].flatten(0, 2).contiguous()


def _merge(blocks: Tensor, like: Tensor, grid: Shape, block: Shape) -> Tensor:
    places = members(grid, block, like.device).flatten().argsort()[: like.shape[1]]
    return blocks.view(len(like), like.shape[2], -1, like.shape[3]).transpose(1, 2)[:, places].to(like).contiguous()
