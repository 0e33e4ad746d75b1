"""`torch.ops.mev_kernels.event_attention`: opaque to the compiler, so back ends may loop and branch on data."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from mev_kernels.backends import (
    BackendUnavailableError,
    dtype_obstacle,
    head_obstacle,
    import_obstacle,
    kernel_obstacle,
    load,
    ops_are_watched,
    register_op,
    wants_grad,
)
from mev_kernels.event import by_frame
from mev_kernels.event.portable import CpuBackend, FoldedBackend, xformers_attention
from mev_kernels.event.reference import Gradients, Problem
from mev_kernels.first_use import use_triton

BACKENDS = ("auto", "triton", "sdpa", "xformers", "reference")

_TRITON = "mev_kernels.event.launch"
_PORTABLE = FoldedBackend()
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? offset, Tensor bias, "
    "SymInt tokens_per_frame, SymInt token_offset"
)


class EventBackend(Protocol):
    """Both passes of the op. Results are contiguous, and `lse` means something only to the back end that made it."""

    def forward(self, problem: Problem, for_backward: bool) -> tuple[Tensor, Tensor]: ...

    def backward(self, problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, timing: bool) -> Gradients: ...


def select_backend(name: str, problem: Problem, for_backward: bool, timing: bool | None = None) -> EventBackend:
    """The back end called `name`, or for "auto" the fastest that can take this problem.

    `timing` is None in the forward pass, which should not wait for the backward kernels to compile.
    """
    q = problem.q
    variant = q.shape[-1], problem.offset is not None, for_backward
    if use_triton("event attention", name, q, _probe, *variant, None, obstacle=head_obstacle(q)):
        if timing is None or use_triton("event attention's gradients", name, q, _probe, *variant, timing):
            return load(_TRITON)
        return _PORTABLE  # it needs no log-sum-exp of its own
    if name == "xformers":
        if obstacle := _xformers_obstacle(q):
            raise BackendUnavailableError(f"The xformers back end cannot run: {obstacle}.")
        return FoldedBackend(xformers_attention)
    if by_frame.suits(problem):
        return by_frame
    return CpuBackend() if q.is_cpu else _PORTABLE


def _probe(
    randn: Callable[..., Tensor], fused: bool, head_dim: int, rotation: bool, for_backward: bool, timing: bool | None
) -> list[Tensor]:
    """Keys that stay resident, then more than any block holds. The first frame reaches two captions of three."""
    backend = load(_TRITON) if fused else _PORTABLE
    results: list[Tensor] = []
    (q, grad), (k, v) = randn(2, 1, 2 * 72, 2, head_dim), randn(2, 1, 3, 70, 2, head_dim)
    offset, bias = randn(2, 1, 2, 3).float()
    bias[0, 0, 1] = -torch.inf
    for lengths in ([50, 9, 30], [70, 70, 21]):
        problem = Problem(q, k, v, torch.tensor([lengths], device=q.device), offset if rotation else None, bias, 72, 0)
        out, lse = backend.forward(problem, for_backward)
        results += [out] if timing is None else backend.backward(problem, grad, out, lse, timing)
    return results


def triton_obstacle(q: Tensor) -> str | None:
    """Why the Triton kernels cannot take queries like these, if they cannot."""
    return head_obstacle(q) or kernel_obstacle(q)


def _xformers_obstacle(q: Tensor) -> str | None:
    if not q.is_cuda:
        return f"it needs a CUDA or ROCm device, not {q.device.type}"
    if torch.version.hip and q.dtype == torch.float32:
        return "on ROCm it takes only float16 and bfloat16"
    return dtype_obstacle(q) or import_obstacle("xformers.ops")


def _forward(backend: str, for_backward: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    implementation = select_backend(backend, problem, for_backward)
    if not (problem.q.numel() and problem.k.numel()):
        return problem.q.new_zeros(problem.q.shape), problem.empty_lse().zero_()
    return implementation.forward(problem, for_backward)


def _backward(backend: str, timing: bool, grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> Gradients:
    problem = Problem(*arguments)
    if not (problem.q.numel() and problem.k.numel()):
        return [x.zero_() for x in _fake_backward(backend, timing, grad, out, lse, *arguments)]
    return select_backend(backend, problem, True, timing).backward(problem, grad, out, lse, timing)


def _fake_forward(backend: str, for_backward: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    return problem.q.new_empty(problem.q.shape), problem.empty_lse()


def _fake_backward(backend: str, timing: bool, grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> Gradients:
    grads, bias = [x.new_empty(x.shape) for x in arguments[:3]], Problem(*arguments).bias
    return [*grads, bias.new_empty(*bias.shape, 2)] if timing else grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, _, *tensors, ctx.tokens_per_frame, ctx.token_offset = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor, direct: bool = False) -> tuple[Tensor | None, ...]:
    backward = _backward if direct else _backward_op
    wanted, place = ctx.needs_input_grad[6:8], (ctx.tokens_per_frame, ctx.token_offset)  # of offset and bias
    dq, dk, dv, *dtiming = backward(ctx.backend, any(wanted), grad, *ctx.saved_tensors, *place)
    doffset, dbias = (dtiming[0][..., index] if wanted[index] else None for index in range(2))
    return None, None, dq, dk, dv, None, doffset, dbias, None, None


_FORWARD = f"(str backend, bool for_backward, {_PROBLEM}) -> (Tensor, Tensor)"
_BACKWARD = f"(str backend, bool timing, Tensor grad, Tensor out, Tensor lse, {_PROBLEM}) -> Tensor[]"
_forward_op = register_op("event_attention", _FORWARD, _forward, _fake_forward, _differentiate, _save)
_backward_op = register_op("event_attention_backward", _BACKWARD, _backward, _fake_backward)


def _eager_forward(backend: str, for_backward: bool, q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    direct = (q.is_cuda or backend == "triton") and not ops_are_watched()
    return (_forward if direct else _forward_op)(backend, for_backward, q, *rest)


class _Eager(torch.autograd.Function):
    """The registered op's gradient with less Python around it: on a GPU, that takes longer than the kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _eager_forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With gradients on, the caller wants a second derivative, which the registered op refuses in plain words.
        return _differentiate(ctx, grad, direct=_is_eager(grad) and not torch.is_grad_enabled())


def _is_eager(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(x) is Tensor and not x.is_meta


def run_op(backend: str, problem: Problem) -> Tensor:
    q, k, v, _, offset, bias, *_ = problem
    if not _is_eager(q):  # an exported program may be trained later
        return _forward_op(backend, True, *problem)[0]
    if wants_grad(q, k, v, offset, bias):
        return _Eager.apply(backend, True, *problem)
    return _eager_forward(backend, False, *problem)[0]
