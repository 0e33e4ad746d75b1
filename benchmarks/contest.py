"""What a case hands to the timer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Outputs = Sequence[Tensor]

OURS, OURS_COMPILED, STOCK, STOCK_COMPILED = "ours", "ours compiled", "stock", "stock compiled"


class UnavailableError(Exception):
    """A contender cannot run here, for the reason given."""


class Job(NamedTuple):
    """A contender, set up. Only `run` is timed."""

    run: Callable[[], Outputs]
    holds: object = ()  # the tensors, modules and optimizers that it needs in memory between runs
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # entered before the clock starts
    steps: int = 1  # a run's time is divided by this


class Contender(NamedTuple):
    name: str
    build: Callable[[], Job]
    setting: str = ""  # a baseline may enter with several, and is then judged by its fastest
    compiles: bool = False


@dataclass(frozen=True)
class Contest:
    contenders: Sequence[Contender]
    reference: Callable[[], Outputs] | str | None = None  # the right outputs, or the contender that gives them
    note: str = ""
    in_process: bool = True  # otherwise there is no memory to watch


def tensor_job(
    function: Callable[..., Tensor | Outputs], inputs: Outputs, grads: Outputs | None, holds: object = ()
) -> Job:
    """`function(*inputs)`. Given a gradient for each output, the inputs' gradients follow the outputs."""
    leaves = [x.detach().requires_grad_(grads is not None) for x in inputs]

    def run() -> Outputs:
        with torch.set_grad_enabled(grads is not None):
            result = function(*leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if grads is None:
            return outputs
        return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, grads)]

    return Job(run, (leaves, grads, holds))
