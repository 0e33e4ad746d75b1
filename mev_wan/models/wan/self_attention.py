"""Which self-attention a pass uses.

A new kind is a class with `plan`, a case in `choose_self_attention`, and a name in `Method.self_attention`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from mev_kernels import sla_attention, vsa_attention
from mev_kernels.window import Attention
from mev_wan.errors import InputError
from mev_wan.models.request import Request
from mev_wan.models.window import TimeWindow
from mev_wan.nn import EventCondition


class Attend(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Attention) -> Tensor:
        """For [B,N,H,d] after the norms and RoPE. `dense` is ordinary attention, on the user's back end."""


class SelfAttention(Protocol):
    def plan(self, model: Any, patches: Tensor, keyframes: Sequence[float]) -> Attend | None:
        """Once a pass, for the embedded video [B,C,F,h,w]: what every block calls, or None for dense attention.

        The last frames are keyframes, at these positions among the others.
        """


class Dense:
    def plan(self, model: Any, patches: Tensor, keyframes: Sequence[float]) -> None:
        return None


@dataclass(frozen=True)  # not a tuple, in which offload's hooks would find the layer and move it
class SparseAttention:
    """The VSA or SLA that a model's weights were trained with, or else dense attention. It is the default."""

    grid: Any = None  # the tokens' frames, rows and columns
    sparsity: float = 0  # VSA's
    learned: Any = None  # one block's share: VSA's gate [B,N,H,d], or SLA's projection

    def plan(self, model: Any, patches: Tensor, keyframes: Sequence[float]) -> Attend | None:
        if model.config.sparse_attention and keyframes:
            raise InputError('sparse attention has no place for keyframes: pass `self_attention="dense"`')
        sparsity = 0.9 if model.config.num_attention_heads >= 40 else 0.8  # FastVideo's, for the 14B and for the others
        return SparseAttention(tuple(patches.shape[2:]), sparsity) if model.config.sparse_attention else None

    def in_block(self, block: Any, x: Tensor, context: Any) -> "SparseAttention | None":
        """For the block's normalised input x [B,N,D]. VACE's control blocks have neither layer, and stay dense."""
        if block.to_gate_compress is None:
            return None if block.proj_l is None else SparseAttention(learned=block.proj_l)
        gate = context.linears.get("to_gate_compress", block.to_gate_compress)(x).unflatten(-1, (block.attn1.heads, -1))
        return SparseAttention(self.grid, self.sparsity, context.shard.to_heads(gate) if context.shard else gate)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Attention) -> Tensor:
        if not isinstance(self.learned, Tensor):
            return sla_attention(q, k, v, self.learned)
        return vsa_attention(q, k, v, self.learned, self.grid, self.sparsity)


def choose_self_attention(request: Request, events: EventCondition | None, times: Any, frames: int) -> SelfAttention:
    """For `frames` latent frames, whose `times` [B,F] come before any keyframes'. `plan_request` chose the window."""
    if request.window is not None:
        return TimeWindow.anchored(request.window, events, None if times is None else times[:, :frames])
    return Dense() if request.settings.method.self_attention == "dense" else SparseAttention()
