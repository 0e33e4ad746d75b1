"""Wan's self-attention, by back end."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.cases.op_baselines import xformers_attention
from benchmarks.contest import Contender, Contest, Job, Outputs, UnavailableError, tensor_job
from benchmarks.rig import Rig
from benchmarks.sdpa import BACKENDS, restricted
from benchmarks.trial import Trial
from mev_kernels.window import dense_attention

CHECKED_QUERIES = 128
MAX_SCORE_BYTES = 2**30


def contest(trial: Trial, rig: Rig) -> Contest:
    q, k, v, grad = (rig.randn(1, trial.tokens, rig.widths.heads, rig.widths.head_dim) for _ in range(4))

    def checked(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> Job:
        """A query's output and gradient depend on no other query, so a few can be checked alone."""
        job = tensor_job(attend, (q, k, v), [grad] if trial.backward else None)
        return job._replace(run=lambda: [x[:, :CHECKED_QUERIES] for x in job.run()[:2]])

    def held_to(backend: str) -> Job:
        if backend == "math" and (scores := 4 * rig.widths.heads * trial.tokens**2) > MAX_SCORE_BYTES:
            raise UnavailableError(f"its scores alone would take {scores / 1e9:.0f} GB")
        return restricted(checked(dense_attention, q, k, v, grad), backend)

    def reference() -> Outputs:
        few = (x.double() for x in (q[:, :CHECKED_QUERIES], k, v, grad[:, :CHECKED_QUERIES]))
        return checked(_written_out, *few).run()

    contenders = [
        Contender("SDPA's own choice", lambda: checked(dense_attention, q, k, v, grad)),
        *(Contender(backend, partial(held_to, backend)) for backend in BACKENDS),
        Contender("xformers", lambda: checked(xformers_attention(q), q, k, v, grad)),
    ]
    return Contest(contenders, reference, f"Errors are against float64, on the first {CHECKED_QUERIES} queries.")


def _written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
