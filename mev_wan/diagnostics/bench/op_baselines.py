"""Event attention as other libraries can compute it, for a batch of one. Nothing here comes from `mev_kernels`.

The rotation depends on the frame and the event together, so every baseline folds it into each frame's keys. That is
also cheaper than turning the queries. Tables and masks are made once, outside the timed call.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mev_wan.diagnostics.bench.contest import UnavailableError

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q [1,F·P,H,d] and k, v [1,E,S,H,d], to [1,F·P,H,d]

ROPE_BASE = 10000.0
ALIGNMENT = 16  # fused GPU attention copies a mask whose rows are not aligned


class KeyTable(NamedTuple):
    """The K caption tokens that each of F frames sees. Spare slots repeat token 0, with a bias of −∞."""

    token: Tensor  # [F,K], an index into the E·S tokens
    phase: Tensor  # [F,K,1,d/2,2], cosine and sine
    bias: Tensor  # [F,K]

    @classmethod
    def build(cls, k: Tensor, lengths: Tensor, offset: Tensor, bias: Tensor, skip: bool) -> "KeyTable":
        """Captions' padding is always left out. With `skip`, so are the events out of a frame's reach."""
        size, head_dim = k.shape[2], k.shape[4]
        real = (torch.arange(size, device=k.device) < lengths[0, :, None]).flatten()
        offset, bias = (x[0].repeat_interleave(size, 1) for x in (offset, bias))
        seen = real & bias.isfinite() if skip else real.expand_as(bias)
        rows = [row.nonzero()[:, 0] for row in seen]
        slots = -(-max(map(len, rows)) // ALIGNMENT) * ALIGNMENT
        token = torch.stack([torch.nn.functional.pad(row, (0, slots - len(row))) for row in rows])
        spare = torch.arange(slots, device=k.device) >= seen.sum(1, keepdim=True)
        frequency = ROPE_BASE ** (-torch.arange(0, head_dim, 2, device=k.device) / head_dim)
        angle = -offset.gather(1, token)[..., None, None] * frequency
        phase = torch.stack([angle.cos(), angle.sin()], -1)
        return cls(token, phase, bias.gather(1, token).masked_fill(spare, -torch.inf))

    def fold(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A batch of frames: q [F,P,H,d], and k, v [F,K,H,d]."""
        k, v = (x.flatten(0, 2).index_select(0, self.token.flatten()) for x in (k.float(), v))
        k, v = k.unflatten(0, self.token.shape).unflatten(-1, (-1, 2)), v.unflatten(0, self.token.shape)
        if torch.compiler.is_compiling():  # one kernel either way: Inductor fuses real arithmetic, and not complex
            (even, odd), (cos, sin) = k.unbind(-1), self.phase.unbind(-1)
            k = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        else:
            k = torch.view_as_real(torch.view_as_complex(k) * torch.view_as_complex(self.phase))
        return q.reshape(len(self.token), -1, *q.shape[2:]), k.flatten(-2).to(v.dtype), v


class Baseline(NamedTuple):
    attend: Attention
    holds: object


def dense_mask(table: KeyTable, q: Tensor) -> Baseline:
    """SDPA with one mask entry for every query and key, as Prompt Relay has."""
    queries = q.shape[1] // len(table.bias)
    return _sdpa(table, table.bias.to(q.dtype)[:, None, None].repeat(1, 1, queries, 1))


def folded_sdpa(table: KeyTable, q: Tensor) -> Baseline:
    """SDPA with one row of mask for each frame."""
    return _sdpa(table, table.bias.to(q.dtype)[:, None, None])


def flex(table: KeyTable, q: Tensor) -> Baseline:
    """FlexAttention, which is fused only once it is compiled."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    live = table.bias.isfinite()
    bias, (frames, slots) = table.bias.masked_fill(~live, 0), live.shape
    blocks = create_block_mask(lambda f, h, i, j: live[f, j], frames, None, q.shape[1] // frames, slots, q.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in table.fold(q, k, v))
        out: Any = flex_attention(query, key, value, lambda score, f, h, i, j: score + bias[f, j], blocks)
        return out.transpose(1, 2).reshape(q.shape)

    return Baseline(attend, (table, bias, live))


def xformers(table: KeyTable, q: Tensor) -> Baseline:
    attention = xformers_attention(q)
    mask = table.bias.to(q.dtype)[:, None, None].expand(-1, q.shape[2], q.shape[1] // len(table.bias), -1)
    return Baseline(lambda q, k, v: attention(*table.fold(q, k, v), attn_bias=mask).reshape(q.shape), (table, mask))


def xformers_attention(q: Tensor) -> Callable[..., Tensor]:
    if not q.is_cuda:
        raise UnavailableError("xformers needs a GPU")
    if find_spec("xformers") is None:
        raise UnavailableError("xformers is not installed")
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention


def _sdpa(table: KeyTable, mask: Tensor) -> Baseline:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        frame_q, k, v = (x.transpose(1, 2) for x in table.fold(q, k, v))
        return scaled_dot_product_attention(frame_q, k, v, mask).transpose(1, 2).reshape(q.shape)

    return Baseline(attend, (table, mask))
