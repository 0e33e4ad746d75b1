"""What a block is, and the op as dense attention under a mask.

Tokens fill a grid of frames, rows and columns, and a block is a box of that grid, cut short at the far edges. A run of
consecutive tokens is a box (n, 1, 1) of the grid (N, 1, 1). Tokens and blocks are both numbered in row-major order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]  # frames, rows, columns


def block_count(grid: Shape, block: Shape) -> int:
    return math.prod([(length + side - 1) // side for length, side in zip(grid, block, strict=True)])


def block_of_token(grid: Shape, block: Shape, device: torch.device) -> Tensor:
    t, y, x = (torch.arange(length, device=device) // side for length, side in zip(grid, block, strict=True))
    return ((t[:, None, None] * (y[-1] + 1) + y[:, None]) * (x[-1] + 1) + x).flatten()


def reference_attention(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, grid: Shape, *blocks: Shape) -> Tensor:
    query_block, key_block = (block_of_token(grid, block, q.device) for block in blocks)
    listed = (kept[..., None] == key_block).sum(-2)[:, :, query_block].double()  # [B,H,N,N]
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / q.shape[-1] ** 0.5 + listed.log()
    weights = scores.clamp(min=-1e300).softmax(-1) * listed.any(-1, keepdim=True)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.double()).to(q.dtype)
