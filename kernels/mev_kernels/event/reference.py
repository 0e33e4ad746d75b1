"""The op's definition: its arguments, its rotation, and a dense reference that stores every score."""

from typing import NamedTuple

import torch
from torch import Tensor

from mev_kernels.backends import accumulation_dtype

BASE = 10000.0  # RoPE turns the pair (2i, 2i+1) of each head at the frequency BASE^(−2i/d)

Gradients = list[Tensor]  # of q, k and v; then, if `timing` asks for them, of offset and bias as one [B,F,E,2]


class Problem(NamedTuple):
    """Checked and cast arguments. The fields are in the order of the op's schema."""

    q: Tensor  # [B,N,H,d]
    k: Tensor  # [B,E,S,H,d]
    v: Tensor  # [B,E,S,H,d]
    lengths: Tensor  # [B,E]
    offset: Tensor | None  # [B,F,E]
    bias: Tensor  # [B,F,E]
    tokens_per_frame: int
    token_offset: int

    def empty_lse(self) -> Tensor:
        """An empty tensor for each query's log-sum-exp, [B,N,H]."""
        return self.q.new_empty(self.q.shape[:3], dtype=accumulation_dtype(self.q.dtype))


def angles(position: Tensor, head_dim: int) -> Tensor:
    """The angle by which each pair turns at `position`: [...] to [..., d/2]."""
    exponent = torch.arange(0, head_dim, 2, device=position.device, dtype=position.dtype) / head_dim
    return position[..., None] * BASE**-exponent


def offset_grad(keys: Tensor, dkeys: Tensor) -> Tensor:
    """Each key's share of its offset's gradient: [...,d] to [...]. A rotation's derivative is a quarter turn."""
    turned = dkeys[..., 0::2] * keys[..., 1::2] - dkeys[..., 1::2] * keys[..., 0::2]
    return (turned * angles(turned.new_ones(()), keys.shape[-1])).sum(-1)


def reference_attention(problem: Problem) -> Tensor:
    """softmax(q·rotate(k, −offset[f,e])/√d + bias[f,e])·v, with one softmax over the tokens of all events."""
    q, k, v, lengths, offset, bias, tokens_per_frame, token_offset = problem
    dtype, head_dim = q.dtype, q.shape[-1]
    frame = (token_offset + torch.arange(q.shape[1], device=q.device)) // tokens_per_frame
    real = torch.arange(k.shape[2], device=q.device) < lengths[..., None]  # [B,E,S]
    live = real[:, None] & (bias[:, frame, :, None] != -torch.inf)  # [B,N,E,S]
    k, v = (torch.where(real[..., None, None], x, 0).to(bias.dtype) for x in (k, v))

    # Turning a query by +offset scores the same as turning the keys by −offset.
    q = q.to(bias.dtype)[:, :, None].expand(-1, -1, k.shape[1], -1, -1)  # [B,N,E,H,d]
    if offset is not None:
        angle = angles(offset[:, frame].masked_fill(~live.any(-1), 0), head_dim)[..., None, :]
        even, odd, cos, sin = q[..., 0::2], q[..., 1::2], angle.cos(), angle.sin()
        q = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bnehd,beshd->bnhes", q, k) * head_dim**-0.5 + bias[:, frame, None, :, None]
        dead = ~live.flatten(2)[:, :, None]  # [B,N,1,E·S]
        scores = scores.flatten(3).masked_fill(dead, -torch.inf).masked_fill(dead.all(-1, keepdim=True), 0)
        weights = scores.softmax(-1).masked_fill(dead, 0)
        return torch.einsum("bnhk,bkhd->bnhd", weights, v.flatten(1, 2)).to(dtype)
