"""Self-attention by back end and windowed, and the event layer as its timeline gains events."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mev_kernels.window import MIN_WINDOW, dense_attention, plan_window, run_length, window_attention
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, UnavailableError, Workload, tensor_workload
from mev_wan.diagnostics.bench.op import restricted, xformers_attention
from mev_wan.diagnostics.bench.results import OURS, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.models.sampling import MAX_WINDOW
from mev_wan.nn import TemporalCrossAttention

CHECKED_QUERIES = 128
MAX_SCORE_BYTES = 2**30
EVENT_COUNTS = (2, 5, 21)


def layer_by_events(trial: Trial, rig: Rig) -> Contest:
    """The counts compete in one contest, so that their ratio comes from interleaved rounds."""
    layer = TemporalCrossAttention(rig.widths.dim, rig.widths.heads, gate_init=0.5).to(rig.device, rig.dtype)
    x, times = rig.randn(1, trial.tokens, rig.widths.dim), inputs.frame_times(trial, rig)
    grads = [torch.randn_like(x)] if trial.backward else None

    def build(count: int) -> Workload:
        events = inputs.event_condition(trial.but(events=count), rig, rig.widths.dim)
        return tensor_workload(lambda x: layer(x, events, times), [x], grads, weights=list(layer.parameters()))

    contenders = [Contender(f"{count} events", partial(build, count)) for count in EVENT_COUNTS]
    return Contest(contenders, note="The whole call: ReRoPE, the four projections, the op and the gate.")


def self_attention(trial: Trial, rig: Rig) -> Contest:
    q, k, v, grad = (rig.randn(1, trial.tokens, rig.widths.heads, rig.widths.head_dim) for _ in range(4))

    def checked(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> Workload:
        """A query's output and gradient depend on no other query, so a few can be checked alone."""
        workload = tensor_workload(attend, (q, k, v), [grad] if trial.backward else None)
        return workload._replace(run=lambda: [x[:, :CHECKED_QUERIES] for x in workload.run()[:2]])

    def held_to(backend: str) -> Workload:
        if backend == "math" and (scores := 4 * rig.widths.heads * trial.tokens**2) > MAX_SCORE_BYTES:
            raise UnavailableError(f"its scores alone would take {scores / 1e9:.0f} GB")
        return restricted(checked(dense_attention, q, k, v, grad), backend)

    def reference() -> Outputs:
        few = (x.double() for x in (q[:, :CHECKED_QUERIES], k, v, grad[:, :CHECKED_QUERIES]))
        return checked(_written_out, *few).run()

    contenders = [
        Contender("SDPA's own choice", lambda: checked(dense_attention, q, k, v, grad)),
        *(Contender(backend, partial(held_to, backend)) for backend in ("flash", "efficient", "cuDNN", "math")),
        Contender("xformers", lambda: checked(xformers_attention(q), q, k, v, grad)),
    ]
    return Contest(contenders, reference, f"Errors are against float64, on the first {CHECKED_QUERIES} queries.")


def _written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def window(trial: Trial, rig: Rig) -> Contest:
    count, size = max(trial.latent_frames, MIN_WINDOW), trial.tokens_per_frame
    q, k, v, grad = (rig.randn(1, count * size, rig.widths.heads, rig.widths.head_dim) for _ in range(4))
    frames, window = torch.arange(count, device=rig.device), min(MAX_WINDOW, count)
    event_length = max(1, count // trial.events)
    plan = plan_window(frames[None] // event_length * event_length, window, torch.rand(rig.widths.head_dim // 6))
    workload = partial(tensor_workload, inputs=(q, k, v), grads=[grad] if trial.backward else None)

    def flex() -> Workload:
        sees = torch.zeros(count, count, dtype=torch.bool, device=rig.device)
        sees.scatter_(1, plan.frames[0, frames // run_length(window)], True)
        mask = torch.compile(create_block_mask)(
            lambda b, h, i, j: sees[i // size, j // size], None, None, count * size, count * size, rig.device
        )
        compiled: Any = torch.compile(flex_attention)

        def attend(*tensors: Tensor) -> Tensor:
            return compiled(*(x.transpose(1, 2) for x in tensors), block_mask=mask).transpose(1, 2)

        return workload(attend)

    contenders = [
        Contender(OURS, lambda: workload(partial(window_attention, plan=plan))),
        Contender("FlexAttention", flex, compiles=True),
        Contender("dense", lambda: workload(dense_attention)),
    ]
    return Contest(contenders, note="FlexAttention reads the same frames, but does not move the anchors' positions.")
