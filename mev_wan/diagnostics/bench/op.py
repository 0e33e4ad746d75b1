"""`event_attention` against other ways to compute it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mev_kernels import event_attention
from mev_kernels.check import attend
from mev_kernels.event.reference import Problem
from mev_wan.diagnostics.bench import inputs, op_baselines
from mev_wan.diagnostics.bench.contest import OURS, Contender, Contest, Outputs, Workload, precise_run, tensor_workload
from mev_wan.diagnostics.bench.op_baselines import Baseline, KeyTable, restricted
from mev_wan.diagnostics.bench.results import Trial
from mev_wan.diagnostics.bench.rig import Rig

DENSE_MASK, FOLDED_SDPA = "dense mask", "folded SDPA"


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
            if make is op_baselines.flex:
                op_baselines.check_flex(q, trial.backward)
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
        "Errors are against the portable path in a higher precision."
    )
    return Contest(contenders, partial(reference, problem, grads), note)
