"""`event_attention` against baselines from other libraries, which share no arithmetic with it and take a batch of one.

The rotation depends on the frame and the event together, so every baseline folds it into each frame's keys. That is
also cheaper than turning the queries. Tables and masks are made once, outside the timed call.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mev_kernels import event_attention
from mev_kernels.check import SDPA_BACKENDS, attend
from mev_kernels.event.reference import Problem
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import (
    Contender,
    Contest,
    Outputs,
    UnavailableError,
    Workload,
    precise_run,
    tensor_workload,
)
from mev_wan.diagnostics.bench.results import OURS, Trial
from mev_wan.diagnostics.bench.rig import Rig

Baseline = partial[Tensor]  # plain attention over a batch of frames: q [F,P,H,d] and k, v [F,K,H,d], with its mask

DENSE_MASK, FOLDED_SDPA = "dense mask", "folded SDPA"
ROPE_BASE = 10000.0
ALIGNMENT = 16  # fused GPU attention copies a mask whose rows are not aligned


def reference(problem: Problem, grads: Outputs | None) -> Outputs:
    """The portable path in a higher precision, since the reference stores every score."""
    return precise_run(lambda q, k, v: attend(problem._replace(q=q, k=k, v=v), "sdpa"), problem[:3], grads)


def contest(trial: Trial, rig: Rig) -> Contest:
    q, k, v, lengths, offset, bias, *_ = problem = inputs.op_problem(trial, rig)
    assert offset is not None
    timing, grads = (lengths, offset, bias), [torch.randn_like(q)] if trial.backward else None

    def ours(backend: str) -> Workload:
        return tensor_workload(lambda q, k, v: event_attention(q, k, v, *timing, backend), (q, k, v), grads, timing)

    def baseline(
        name: str, make: Callable[[KeyTable, Tensor], Baseline], skip: bool, kernel: str = "", compiles: bool = False
    ) -> Contender:
        def build() -> Workload:
            if make is flex:
                check_flex(q, trial.backward)
            attention = make(table := KeyTable.build(k, *timing, skip), q)
            whole = torch.compile(table.attend, fullgraph=True) if compiles else table.attend
            workload = tensor_workload(partial(whole, attention), (q, k, v), grads, (table, attention.keywords))
            return restricted(workload, kernel) if kernel else workload

        setting = filter(None, ["skipping" * skip, kernel, "compiled" * compiles])
        return Contender(name, build, ", ".join(setting), compiles)

    kernels = ["efficient", "cuDNN"] if rig.on_gpu else [""]  # the fused back ends that take a mask
    contenders = [
        Contender(OURS, partial(ours, "auto")),
        *([Contender(f"{OURS}, portable path", partial(ours, "sdpa"))] if rig.on_gpu else []),
        *(baseline(DENSE_MASK, dense_mask, False, kernel) for kernel in kernels),
        *(baseline(FOLDED_SDPA, folded_sdpa, skip, kernel) for skip in (False, True) for kernel in kernels),
        baseline(FOLDED_SDPA, folded_sdpa, True, compiles=True),
        baseline("FlexAttention", flex, True, compiles=True),
        baseline("xformers", xformers, True),
    ]
    note = (
        "Every baseline folds the rotation into each frame's keys and drops the captions' padding. "
        "Errors are against the portable path in a higher precision."
    )
    return Contest(contenders, partial(reference, problem, grads), note)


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

    def attend(self, baseline: Baseline, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The op on q [1,F·P,H,d] and k, v [1,E,S,H,d]."""
        k, v = (x.flatten(0, 2).index_select(0, self.token.flatten()) for x in (k.float(), v))
        k, v = k.unflatten(0, self.token.shape).unflatten(-1, (-1, 2)), v.unflatten(0, self.token.shape)
        if torch.compiler.is_compiling():  # one kernel either way: Inductor fuses real arithmetic, and not complex
            (even, odd), (cos, sin) = k.unbind(-1), self.phase.unbind(-1)
            k = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        else:
            k = torch.view_as_real(torch.view_as_complex(k) * torch.view_as_complex(self.phase))
        return baseline(q.reshape(len(self.token), -1, *q.shape[2:]), k.flatten(-2).to(v.dtype), v).reshape(q.shape)


def dense_mask(table: KeyTable, q: Tensor) -> Baseline:
    """SDPA with one mask entry for every query and key, as Prompt Relay has."""
    mask = table.bias.to(q.dtype)[:, None, None].repeat(1, 1, q.shape[1] // len(table.bias), 1)
    return partial(_heads_first, scaled_dot_product_attention, attn_mask=mask)


def folded_sdpa(table: KeyTable, q: Tensor) -> Baseline:
    """SDPA with one row of mask for each frame."""
    return partial(_heads_first, scaled_dot_product_attention, attn_mask=table.bias.to(q.dtype)[:, None, None])


def flex(table: KeyTable, q: Tensor) -> Baseline:
    """FlexAttention, which is fused only once it is compiled."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    live = table.bias.isfinite()
    bias, (frames, slots) = table.bias.masked_fill(~live, 0), live.shape
    blocks = create_block_mask(lambda f, h, i, j: live[f, j], frames, None, q.shape[1] // frames, slots, q.device)
    return partial(_heads_first, flex_attention, score_mod=lambda x, f, h, i, j: x + bias[f, j], block_mask=blocks)


def xformers(table: KeyTable, q: Tensor) -> Baseline:
    mask = table.bias.to(q.dtype)[:, None, None].expand(-1, q.shape[2], q.shape[1] // len(table.bias), -1)
    return partial(xformers_attention(q), attn_bias=mask)


def restricted(workload: Workload, backend: str) -> Workload:
    """The workload, with SDPA restricted to one of its back ends. Its lengthy warnings on refusing are hidden."""

    @contextmanager
    def context() -> Iterator[None]:
        try:
            with sdpa_kernel(SDPA_BACKENDS[backend.lower()]), warnings.catch_warnings(action="ignore"):
                yield
        except RuntimeError as error:
            if str(error).startswith(("No available kernel", "No viable backend")):
                raise UnavailableError(f"SDPA's {backend} back end does not take this call here") from None
            raise

    return workload._replace(context=context)


def check_flex(q: Tensor, backward: bool) -> None:
    if backward and q.is_cpu:
        raise UnavailableError("it has no backward pass on the CPU")


def xformers_attention(q: Tensor) -> Callable[..., Tensor]:
    if not q.is_cuda:
        raise UnavailableError("xformers needs a GPU")
    if find_spec("xformers") is None:
        raise UnavailableError("xformers is not installed")
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention


def _heads_first(attention: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
