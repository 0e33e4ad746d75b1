"""`event_attention` against other ways to compute it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mev_kernels import event_attention
from mev_wan.diagnostics.bench import inputs, op_baselines
from mev_wan.diagnostics.bench.contest import (
    OURS,
    Contender,
    Contest,
    Outputs,
    UnavailableError,
    Workload,
    restricted,
    tensor_workload,
)
from mev_wan.diagnostics.bench.op_baselines import Baseline, KeyTable
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig

DENSE_MASK, FOLDED_SDPA = "dense mask", "folded SDPA"


def contest(trial: Trial, rig: Rig) -> Contest:
    q, k, v, lengths, offset, bias, *_ = inputs.op_problem(trial, rig)
    assert offset is not None
    timing, grads = (lengths, offset, bias), [torch.randn_like(q)] if trial.backward else None

    def ours(backend: str) -> Workload:
        return tensor_workload(lambda q, k, v: event_attention(q, k, v, *timing, backend), (q, k, v), grads, timing)

    def baseline(
        name: str, make: Callable[[KeyTable, Tensor], Baseline], skip: bool, kernel: str = "", compiles: bool = False
    ) -> Contender:
        def build() -> Workload:
            if make is op_baselines.flex and trial.backward and not rig.on_gpu:
                raise UnavailableError("it has no backward pass on the CPU")
            attend, holds = make(KeyTable.build(k, *timing, skip), q)
            workload = tensor_workload(
                torch.compile(attend, fullgraph=True) if compiles else attend, (q, k, v), grads, holds
            )
            return restricted(workload, kernel) if kernel else workload

        setting = filter(None, ["skipping" * skip, kernel, "compiled" * compiles])
        return Contender(name, build, ", ".join(setting), compiles)

    def reference() -> Outputs:
        """Frame by frame, because the reference stores every score."""
        precise, size = torch.float32 if rig.on_gpu else torch.float64, trial.tokens_per_frame
        frames = []
        for start in range(0, trial.tokens, size):
            attend = partial(event_attention, backend="reference", tokens_per_frame=size, token_offset=start)
            attend = partial(attend, lengths=lengths, offset=offset, bias=bias)
            frame_q, *frame_grads = (x[:, start : start + size].to(precise) for x in (q, *(grads or ())))
            frames.append(tensor_workload(attend, (frame_q, k.to(precise), v.to(precise)), frame_grads or None).run())
        parts = list(zip(*frames, strict=True))  # out and dq are split between frames; dk and dv sum over them
        return [*(torch.cat(part, 1) for part in parts[:2]), *(torch.stack(part).sum(0) for part in parts[2:])]

    kernels = ["efficient", "cuDNN"] if rig.on_gpu else [""]  # the fused back ends that take a mask
    contenders = [
        Contender(OURS, partial(ours, "auto")),
        *([Contender(f"{OURS}, portable path", partial(ours, "sdpa"))] if rig.on_gpu else []),
        *(baseline(DENSE_MASK, op_baselines.dense_mask, False, kernel) for kernel in kernels),
        *(
            baseline(FOLDED_SDPA, op_baselines.folded_sdpa, skip, kernel)
            for skip in (False, True)
            for kernel in kernels
        ),
        baseline(FOLDED_SDPA, op_baselines.folded_sdpa, True, compiles=True),
        baseline("FlexAttention", op_baselines.flex, True, compiles=True),
        baseline("xformers", op_baselines.xformers, True),
    ]
    note = (
        "Every baseline folds the rotation into each frame's keys and drops the captions' padding. "
        "Errors are against the reference in a higher precision."
    )
    return Contest(contenders, reference, note)
