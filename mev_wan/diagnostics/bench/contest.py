"""What a case passes to the timer: contenders that do the same work, and a reference for their results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outputs = Sequence[Tensor]


class UnavailableError(Exception):
    """A contender cannot run here, for the reason given."""


class Workload(NamedTuple):
    """A contender, set up. Only `run` is timed."""

    run: Callable[[], Outputs]
    holds: object = ()  # the tensors, modules and optimizers that it needs in memory between runs
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered before the clock starts
    steps: int = 1  # a run's time is divided by this
    stages: Mapping[str, float] = {}


class Contender(NamedTuple):
    name: str
    build: Callable[[], Workload]
    setting: str = ""  # a baseline may run with several settings, and its fastest counts
    compiles: bool = False
    reference: Callable[[], Outputs] | None = None  # for one that computes something else than the others


class Contest(NamedTuple):
    contenders: Sequence[Contender]
    reference: Callable[[], Outputs] | str | None = None  # the right outputs, or the contender that gives them
    note: str = ""


def tensor_workload(
    function: Callable[..., Any], inputs: Outputs, grads: Outputs | None, holds: object = (), weights: Outputs = ()
) -> Workload:
    """`function(*inputs)`. Given a gradient for each output, the inputs' gradients follow the outputs.

    Those of `weights` are then computed too, and dropped.
    """
    leaves = [x.detach().requires_grad_(grads is not None) for x in inputs]

    def run() -> Outputs:
        with torch.set_grad_enabled(grads is not None):
            result = function(*leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if grads is None:
            return outputs
        found = torch.autograd.grad(outputs, [*leaves, *weights], grads)
        return [*(x.detach() for x in outputs), *found[: len(leaves)]]

    return Workload(run, (leaves, grads, holds, weights))


def precise_run(function: Callable[..., Tensor], inputs: Outputs, grads: Outputs | None) -> Outputs:
    """What `tensor_workload` gives in float64 on a CPU, and in float32 on a GPU."""
    precise = torch.float64 if inputs[0].is_cpu else torch.float32
    return tensor_workload(function, [x.to(precise) for x in inputs], grads and [x.to(precise) for x in grads]).run()
