"""The op in plain torch: it gathers the kept keys of a few query blocks at a time, and calls SDPA on them."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mev_kernels.backends import accumulation_dtype, input_gradients
from mev_kernels.sparse.reference import Shape, block_count

_CPU_GATHER, _GPU_GATHER = 2**20, 2**27  # numbers gathered at once: within a CPU's cache, and enough to fill a GPU
_MASKED = -3e4  # finite, so that a query with no keys gets the padding's values, which are zero


def attend(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, queries: Shape, keys: Shape) -> Tensor:
    blocks = _split(q, grid, queries)
    for rows, _, key, value, bias in _gather(k, v, kept, grid, keys):  # each result replaces its queries
        blocks[rows] = scaled_dot_product_attention(blocks[rows], key, value, bias)
    return _merge(blocks, q, grid, queries)


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, queries: Shape, keys: Shape
) -> list[Tensor]:
    """Each chunk attends again, since keeping the gathered keys would take memory that grows as N²."""
    blocks, grads = _split(q, grid, queries), _split(grad, grid, queries)
    dk, dv = (torch.zeros_like(_split(x, grid, keys), dtype=accumulation_dtype(x.dtype)) for x in (k, v))
    for rows, index, *gathered, bias in _gather(k, v, kept, grid, keys):
        attention = partial(scaled_dot_product_attention, attn_mask=bias)
        grads[rows], *parts = input_gradients(attention, (blocks[rows], *gathered), grads[rows])
        for total, part in zip((dk, dv), parts, strict=True):
            total.index_add_(0, index, part.reshape(-1, *total.shape[1:]).to(total.dtype))
    return [_merge(grads, q, grid, queries), _merge(dk, k, grid, keys), _merge(dv, v, grid, keys)]


def pool(x: Tensor, grid: Shape, block: Shape) -> Tensor:
    """The mean of each block's tokens: [B,H,blocks,d], in at least float32."""
    sums = _split(x, grid, block).sum((1, 2), dtype=accumulation_dtype(x.dtype)).unflatten(0, (len(x), x.shape[2], -1))
    return sums[:, :, :-1] / (members(grid, block, x.device)[:-1] < x.shape[1]).sum(1, keepdim=True)


def members(grid: Shape, block: Shape, device: torch.device) -> Tensor:
    """The tokens of each block, and last an empty block: [blocks + 1, size], with N for padding."""
    count, (t, y, x) = math.prod(grid), block
    tokens = torch.arange(count, device=device).view(*grid)
    tokens = pad(tokens, (0, -grid[2] % x, 0, -grid[1] % y, 0, -grid[0] % t), value=count)
    return pad(tokens.unfold(0, t, t).unfold(1, y, y).unfold(2, x, x).reshape(-1, t * y * x), (0, 0, 0, 1), value=count)


def _gather(k: Tensor, v: Tensor, kept: Tensor, grid: Shape, keys: Shape) -> Iterator[tuple[Tensor, ...]]:
    """In chunks: query blocks and their key blocks as rows of `_split`, then the keys, values and mask for SDPA."""
    (count, top), key_count, head_dim = kept.shape[2:], block_count(grid, keys), k.shape[-1]
    kept = kept.where((kept >= 0) & (kept < key_count), key_count).reshape(-1, top)
    bias = (members(grid, keys, k.device) == k.shape[1]).to(k.dtype) * _MASKED
    k, v = _split(k, grid, keys), _split(v, grid, keys)
    step = max(1, (_CPU_GATHER if k.is_cpu else _GPU_GATHER) // (top * math.prod(keys) * head_dim))
    for rows in torch.arange(len(kept), device=k.device).split(min(step, 2**15)):  # a GPU's SDPA limits the batch
        index = (kept[rows] + (rows // count * (key_count + 1))[:, None]).flatten()
        gathered = (x.index_select(0, index).view(len(rows), 1, -1, head_dim) for x in (k, v))
        yield rows + rows // count, index, *gathered, bias[kept[rows]].view(len(rows), 1, 1, -1)


def _split(x: Tensor, grid: Shape, block: Shape) -> Tensor:
    """[B,N,H,d] to [B·H·(blocks + 1), 1, size, d], padded with zeros."""
    blocks = pad(x.transpose(1, 2), (0, 0, 0, 1))[:, :, members(grid, block, x.device)]
    return blocks.flatten(0, 2).contiguous()[:, None]


def _merge(blocks: Tensor, like: Tensor, grid: Shape, block: Shape) -> Tensor:
    places = members(grid, block, like.device).flatten().argsort()[: like.shape[1]]
    return blocks.view(len(like), like.shape[2], -1, like.shape[3]).transpose(1, 2)[:, places].to(like).contiguous()
