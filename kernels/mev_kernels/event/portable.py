"""Event attention as plain attention over a (batch·frames) batch, with the rotation folded into each frame's keys."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mev_kernels.backends import input_gradients
from mev_kernels.event.reference import Gradients, Problem, angles, offset_grad

_FEW_PAIRS = 128  # of a frame's tokens and the events: below it, masking keys costs less than copying them
_SLOT_STEP = 16  # fused attention is fastest, on CPUs too, when the number of keys is a multiple of this
_ALIGNMENT = 8  # fused GPU attention wants head sizes in multiples of this


class _Run(NamedTuple):
    """Consecutive frames that hold equally many of the call's tokens."""

    frames: slice
    tokens: slice
    groups: int  # sets of keys for each sample: one for each frame, or a single one that the frames share

    def grouped(self, x: Tensor) -> Tensor:
        """This run's part of x [B,N,...], as [B·groups,P,...]."""
        return x[:, self.tokens].unflatten(1, (self.groups, -1)).flatten(0, 1)


def _runs(problem: Problem, takes_bias_by_query: bool) -> Iterator[_Run]:
    """At most three: the end of a frame, whole frames, and the start of a frame."""
    start, total, size = 0, problem.q.shape[1], problem.tokens_per_frame
    share_keys = problem.offset is None and takes_bias_by_query and size * problem.k.shape[1] <= _FEW_PAIRS
    while start < total:
        frame, skipped = divmod(problem.token_offset + start, size)
        each = min(size - skipped, total - start)
        count = (total - start) // size if each == size else 1
        yield _Run(slice(frame, frame + count), slice(start, start + count * each), 1 if share_keys else count)
        start += count * each


def _join(parts: list[Tensor], batch: int) -> Tensor:
    """The inverse of `grouped`, over all runs."""
    parts = [part.reshape(batch, -1, *part.shape[2:]) for part in parts]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, 1)


def _rows(x: Tensor) -> Tensor:
    """[B,E,S,H,d] as one row a token, plus a row of zeros for unused slots: the padding itself may hold NaN."""
    return F.pad(x.flatten(0, 2), (0, 0, 0, 0, 0, 1))


def rotate_(x: Tensor, phase: Tensor) -> Tensor:
    """Multiply the pairs of x by `phase`, in the phase's precision; in place if x has that already."""
    x = x.to(phase.dtype.to_real()).contiguous()
    torch.view_as_complex(x.unflatten(-1, (-1, 2))).mul_(phase)
    return x


class _Slots:
    """The caption tokens in reach of each of G = B·groups groups, packed into as few slots K as the fullest needs."""

    def __init__(self, problem: Problem, run: _Run) -> None:
        batch, events, size, _, head_dim = problem.k.shape
        device, bias = problem.k.device, problem.bias[:, run.frames].unflatten(1, (run.groups, -1))
        in_reach = (bias != -torch.inf).any(2)
        lengths = torch.where(in_reach, problem.lengths[:, None].clamp(0, size), 0).flatten(0, 1)  # [G,E]
        ends = lengths.cumsum(1)
        # A frame with no key attends to the spare slots, so frames that share their keys always need one.
        frames, most = bias.shape[2], int(ends[:, -1].max())  # the one wait for the device
        needed = max(most + (frames > 1), 1)
        slot = torch.arange(needed + -needed % _SLOT_STEP, device=device).repeat(len(ends), 1)
        event = torch.searchsorted(ends, slot, right=True).clamp_(max=events - 1)
        spare = slot >= ends[:, -1:]

        group = torch.arange(len(ends), device=device)[:, None]
        row = (group // bias.shape[1] * events + event) * size + slot - (ends - lengths).gather(1, event)
        self.event, self.row = event, row.masked_fill_(spare, batch * events * size).flatten()
        self.bias = bias.flatten(0, 1).gather(2, event[:, None].expand(-1, frames, -1))
        self.bias.masked_fill_(spare[:, None], -torch.inf)
        self.bias[..., -1].masked_fill_(self.bias.amax(2) == -torch.inf, 0)
        if frames > 1:
            self.bias = self.bias.repeat_interleave(problem.tokens_per_frame, 1)
        self.frames, self.phase = frames, None
        if problem.offset is not None:
            angle = angles(-problem.offset[:, run.frames].flatten(0, 1).masked_fill(lengths == 0, 0), head_dim)
            self.phase = F.embedding(group * events + event, torch.complex(angle.cos(), angle.sin()).flatten(0, 1))

    def fold(self, k_rows: Tensor, v_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each frame's rotated keys, its values and its biases."""
        k, v = (rows.index_select(0, self.row).unflatten(0, (len(self.bias), -1)) for rows in (k_rows, v_rows))
        if self.phase is not None:
            k = rotate_(k, self.phase[:, :, None]).to(v.dtype)
        return k, v, self.bias

    def timing_grad(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, dk: Tensor, events: int) -> Tensor:
        """The gradients of offset and bias, [G,frames,E,2]. No fused attention gives a bias's, so this scores again."""
        grad, q, k, v, dk = (x.to(self.bias.dtype) for x in (grad, q, k, v, dk))
        dscores = q.new_zeros(*q.shape[:2], k.shape[1])
        for head in range(q.shape[2]):  # one at a time, to bound the memory
            weights = torch.baddbmm(self.bias, q[:, :, head], k[:, :, head].mT, alpha=q.shape[-1] ** -0.5).softmax(-1)
            weighted = weights * (grad[:, :, head] @ v[:, :, head].mT)
            dscores += weighted - weights * weighted.sum(-1, keepdim=True)
        dbias = dscores.unflatten(1, (self.frames, -1)).sum(2)
        doffset = torch.zeros_like(dbias) if self.phase is None else offset_grad(k, dk).sum(-1)[:, None]
        in_event = F.one_hot(self.event, events).to(dbias.dtype)
        return torch.stack([doffset @ in_event, dbias @ in_event], -1)

    def unfold_(self, dk_rows: Tensor, dv_rows: Tensor, dk: Tensor, dv: Tensor) -> None:
        """The transpose of `fold`: add each slot's gradient to its token's row."""
        if self.phase is not None:
            dk = rotate_(dk, self.phase[:, :, None].conj_physical())
        for rows, grad in ((dk_rows, dk), (dv_rows, dv)):
            rows.index_add_(0, self.row, grad.flatten(0, 1).to(rows.dtype))


def torch_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    q, k, v = _swap(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale).transpose(1, 2)


def xformers_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q, k, v, attn_bias=mask, scale=scale)


def _swap(*tensors: Tensor) -> list[Tensor]:
    """Between [G,P,H,...] and SDPA's [G,H,P,...], with the unit last stride that its kernels take for granted."""
    return [(x if x.stride(-1) == 1 else x.contiguous()).transpose(1, 2) for x in tensors]


class FoldedBackend:
    """A back end on a public attention `function`, which takes a mask [G,H,P,K] in q's dtype and gives no log-sum-exp.

    The backward pass folds again, to avoid saving F copies of k and v.
    """

    takes_bias_by_query = False  # [G,P,K], besides [G,1,K]

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor] = torch_sdpa) -> None:
        self.function = function

    def forward(self, problem: Problem, for_backward: bool = True) -> tuple[Tensor, Tensor]:
        rows, runs = (_rows(problem.k), _rows(problem.v)), _runs(problem, self.takes_bias_by_query)
        results = [self.attend(run.grouped(problem.q), *_Slots(problem, run).fold(*rows)) for run in runs]
        out, lse = (_join(list(parts), len(problem.q)) for parts in zip(*results, strict=True))
        return out, lse

    def backward(self, problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, timing: bool) -> Gradients:
        rows, (batch, _, events) = (_rows(problem.k), _rows(problem.v)), problem.bias.shape
        dtiming = [lse.new_zeros(*problem.bias.shape, 2)] if timing else []
        dk_rows, dv_rows = (x.new_zeros(x.shape, dtype=lse.dtype) for x in rows)
        dq_parts = []
        for run in _runs(problem, self.takes_bias_by_query):
            slots = _Slots(problem, run)
            run_grad, q, run_out, run_lse = (run.grouped(x) for x in (grad, problem.q, out, lse))
            k, v, bias = slots.fold(*rows)
            dq, dk, dv = self.attend_backward(run_grad, q, k, v, bias, run_out, run_lse)
            if timing:
                with torch.autocast(q.device.type, enabled=False):
                    by_group = slots.timing_grad(run_grad, q, k, v, dk, events)
                dtiming[0][:, run.frames] = by_group.view(batch, -1, events, 2)
            slots.unfold_(dk_rows, dv_rows, dk, dv)
            dq_parts.append(dq)
        dk, dv = (x[:-1].view(problem.k.shape).to(problem.k.dtype) for x in (dk_rows, dv_rows))
        return [_join(dq_parts, batch), dk, dv, *dtiming]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Plain attention of q [G,P,H,d] to k, v [G,K,H,d], and a log-sum-exp [G,P,H] for `attend_backward`."""
        return self._masked(q, k, v, bias), bias.new_zeros(q.shape[:3])

    def attend_backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        return input_gradients(partial(self._masked, bias=bias), (q, k, v), grad)

    def _masked(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        _, queries, heads, head_dim = q.shape
        scale = head_dim**-0.5
        bias = bias[:, 0] - bias.amax(2)  # keeps the keys that matter within float16's range
        mask = bias.to(q.dtype)
        if mask.dtype != bias.dtype:
            # The bias's rounding error goes into an extra channel of the keys, where every query is 1.
            lost = ((bias - mask) / scale).masked_fill(mask == -torch.inf, 0).to(q.dtype)
            extra = _ALIGNMENT - head_dim % _ALIGNMENT
            q, k, v = F.pad(q, (0, extra), value=1.0), F.pad(k, (0, extra)), F.pad(v, (0, extra))
            k[..., head_dim] = lost[..., None]
        mask = mask[:, None, None].expand(-1, heads, queries, -1)
        if q.data_ptr() % 16:  # torch's fused attention would fault on it. The folded keys are always new tensors.
            q = q.clone()
        with torch.autocast(q.device.type, enabled=False):
            return self.function(q, k, v, mask, scale)[..., :head_dim]


class CpuBackend(FoldedBackend):
    """SDPA's own CPU kernel, called directly because that yields the log-sum-exp and spares a second forward pass."""

    takes_bias_by_query = True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*_swap(q, k, v), attn_mask=bias[:, None])
        return out.transpose(1, 2), lse.transpose(1, 2)

    def attend_backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        widened = (x.to(lse.dtype) for x in (grad, q, k, v, out, lse))  # its half-precision form is far slower
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_swap(*widened), 0.0, False, attn_mask=bias[:, None]
        )
        return [x.to(q.dtype) for x in _swap(*grads)]
