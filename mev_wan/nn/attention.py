"""The gated temporal cross-attention from video tokens to event captions: a full-rank layer, and a low-rank one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mev_kernels import event_attention
from mev_wan.nn.condition import BoundEvents, EventCondition
from mev_wan.nn.fast_binding import bind_for_layer
from mev_wan.nn.norm import FusedLayerNorm, RotaryRMSNorm
from mev_wan.nn.rerope import ReRoPE

GATE_INIT = 1e-3  # near zero, so the host is undisturbed; not zero, so every weight has a gradient from the first step


class Keys(NamedTuple):
    k: Tensor  # [B,E,S,H,d]
    v: Tensor


class TemporalCrossAttention(nn.Module):
    """tanh(gate) · out(softmax(q·rotate(k, −offset)/√d + bias)·v), to be added to the host's hidden states.

    The layer normalises its own input. A frame with no event in reach gets exactly zero.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        context_dim: int | None = None,
        *,
        rerope: ReRoPE | None = None,
        gate_init: float = GATE_INIT,
        eps: float = 1e-6,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if dim % (2 * num_heads):
            raise ValueError(f"dim {dim} must split into {num_heads} heads of even size: channels rotate in pairs")
        self.num_heads = num_heads
        self.backend = backend
        self.rerope = rerope or ReRoPE()
        # Not `to_q` and the like: LoRA targets meant for the host would match them.
        self.norm = FusedLayerNorm(dim, eps)
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(context_dim or dim, dim)
        self.value = nn.Linear(context_dim or dim, dim)
        self.query_norm = RotaryRMSNorm(dim, eps)
        self.key_norm = RotaryRMSNorm(dim, eps)
        self.out = nn.Linear(dim, dim)
        self.gate = nn.Parameter(torch.full((1,), gate_init))

    def forward(
        self,
        x: Tensor,
        events: EventCondition | BoundEvents,
        frame_times: Tensor | None = None,
        tokens_per_frame: int | None = None,
        token_offset: int = 0,
        keys: Keys | None = None,
    ) -> Tensor:
        """The residual for x [B, F·P, D], frame-major, whose frames sit at `frame_times` [B,F] in seconds.

        For a slice of the sequence, give `tokens_per_frame` and the index of its first token as `token_offset`.
        `BoundEvents` from `ReRoPE.bind` need no frame times. `keys` from `project` are reused.
        """
        if isinstance(events, EventCondition):
            if frame_times is None:
                raise ValueError("an EventCondition needs frame_times [B,F], in seconds")
            # `keys` were projected from bound events, which `at_least_two` has padded, so pad these to match.
            events = bind_for_layer(self.rerope, events.at_least_two() if keys else events, frame_times)

        q = self.query_norm(self.query(self.norm(x))).unflatten(-1, (self.num_heads, -1))
        k, v = keys or self.project(events.tokens)
        place: dict[str, Any] = {"tokens_per_frame": tokens_per_frame, "token_offset": token_offset}
        attended = event_attention(q, k, v, events.lengths, events.offset, events.bias, self.backend, **place)

        update = self.out(attended.reshape(-1, x.shape[-1]))
        strength = _strength(self.gate, events, x.shape[1], tokens_per_frame, token_offset).to(x.dtype)
        return (update.view(*strength.shape[:2], -1) * strength).view(x.shape)

    def project(self, tokens: Tensor) -> Keys:
        """The keys and values of packed tokens [B,E,S,C]. They are the same at every denoising step."""
        if tokens.shape[-1] != self.key.in_features:
            raise ValueError(f"event tokens are {tokens.shape[-1]} wide, but context_dim is {self.key.in_features}")
        rows, shape = tokens.flatten(0, 2), (*tokens.shape[:3], self.num_heads, -1)
        return Keys(self.key_norm(self.key(rows)[None]).view(shape), self.value(rows).view(shape))


class LowRankEventAttention(nn.Module):
    """The same gated attention inside a host's text attention, whose queries, keys and values it reuses.

    Each of those, and its own result, gets a low-rank update that starts at zero. The host then projects the sum of
    both attentions' results, so this layer holds no copy of its weights and repeats none of its products.
    """

    def __init__(
        self,
        dim: int,
        rank: int = 8,
        *,
        gate_init: float = GATE_INIT,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (LowRankUpdate(dim, rank).to(device, dtype) for _ in range(4))
        self.gate = nn.Parameter(torch.full((1,), gate_init, device=device))

    def forward(
        self,
        q: Tensor,
        attended: Tensor,
        keys: Keys,
        events: BoundEvents,
        tokens_per_frame: int | None = None,
        token_offset: int = 0,
    ) -> Tensor:
        """The host's result `attended` for its queries q, both [B,N,H,d], plus this layer's. `keys` are `project`'s."""
        place: dict[str, Any] = {"tokens_per_frame": tokens_per_frame, "token_offset": token_offset}
        own = event_attention(self.query(q), *keys, events.lengths, events.offset, events.bias, **place)
        strength = _strength(self.gate, events, q.shape[1], tokens_per_frame, token_offset)
        attended, own = (x.reshape(*strength.shape[:2], -1) for x in (attended, self.out(own)))
        return torch.addcmul(attended, own, strength.to(attended.dtype)).view(q.shape)

    def project(self, k: Tensor, v: Tensor) -> Keys:
        """From the host's keys and values for the captions, [B,E,S,H,d]. They are the same at every denoising step."""
        return Keys(self.key(k), self.value(v))


class LowRankUpdate(nn.Module):
    """x + x·downᵀ·upᵀ, across the heads of x [..., H, d]."""

    def __init__(self, dim: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, dim))
        self.up = nn.Parameter(torch.zeros(dim, rank))
        nn.init.kaiming_uniform_(self.down, a=math.sqrt(5))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, len(self.up))
        return torch.addmm(rows, rows @ self.down.to(x.dtype).T, self.up.to(x.dtype).T).view(x.shape)


def _strength(gate: Tensor, events: BoundEvents, tokens: int, tokens_per_frame: int | None, offset: int) -> Tensor:
    """tanh(gate), fading to zero where no event is near: [B,F,1], or for each token of a slice [B,N,1]."""
    strength = (gate.tanh() * events.presence)[..., None]
    if tokens_per_frame is None or tokens % (tokens_per_frame * strength.shape[1]) == 0:
        return strength
    return strength.repeat_interleave(tokens_per_frame, 1)[:, offset : offset + tokens]
