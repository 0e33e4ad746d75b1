"""`torch.ops.mev_kernels.event_attention`: opaque to the compiler, so back ends may loop and branch on data.

It is registered piece by piece because `torch.library.custom_op` imports torch._dynamo at the first call.
"""

import importlib
from typing import Any, Protocol

import torch
from torch import Tensor

from mev_kernels.backends import BackendUnavailableError, dtype_obstacle, import_obstacle, kernel_obstacle
from mev_kernels.event import by_frame
from mev_kernels.event.portable import CpuAttention, FoldedBackend, MaskedAttention, torch_sdpa, xformers_attention
from mev_kernels.event.reference import Gradients, Problem

BACKENDS = ("auto", "triton", "sdpa", "xformers", "reference")
MAX_TRITON_HEAD_DIM = 128

_FORWARD = "mev_kernels::event_attention"
_BACKWARD = "mev_kernels::event_attention_backward"
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? offset, Tensor bias, "
    "SymInt tokens_per_frame, SymInt token_offset"
)


class EventBackend(Protocol):
    """Both passes of the op. Results are contiguous, and `lse` means something only to the back end that made it."""

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]: ...

    def backward(self, problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients: ...


def select_backend(name: str, problem: Problem) -> EventBackend:
    """The back end called `name`, or for "auto" the fastest that can take this problem."""
    q = problem.q
    if name == "auto":
        name = "triton" if q.is_cuda and not triton_obstacle(q) else "sdpa"
    if name == "sdpa" and by_frame.suits(problem):
        return by_frame
    if name == "sdpa":
        return FoldedBackend(CpuAttention() if q.is_cpu else MaskedAttention(torch_sdpa))
    if obstacle := {"triton": triton_obstacle, "xformers": _xformers_obstacle}[name](q):
        raise BackendUnavailableError(f"The {name} back end cannot run: {obstacle}.")
    if name == "xformers":
        return FoldedBackend(MaskedAttention(xformers_attention))
    return importlib.import_module("mev_kernels.event.launch")


def triton_obstacle(q: Tensor) -> str | None:
    """Why the Triton kernels cannot take queries like these, if they cannot."""
    if q.shape[-1] > MAX_TRITON_HEAD_DIM:
        return f"it takes head sizes up to {MAX_TRITON_HEAD_DIM}, not {q.shape[-1]}"
    return kernel_obstacle(q)


def _xformers_obstacle(q: Tensor) -> str | None:
    if not q.is_cuda:
        return f"it needs a CUDA or ROCm device, not {q.device.type}"
    if torch.version.hip and q.dtype == torch.float32:
        return "on ROCm it takes only float16 and bfloat16"
    return dtype_obstacle(q) or import_obstacle("xformers.ops")


def _forward(backend: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    implementation = select_backend(backend, problem)
    if not (problem.q.numel() and problem.k.numel()):
        return problem.q.new_zeros(problem.q.shape), problem.empty_lse().zero_()
    return implementation.forward(problem)


def _backward(backend: str, grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> Gradients:
    problem = Problem(*arguments)
    if not (problem.q.numel() and problem.k.numel()):
        dq, dk, dv = (x.new_zeros(x.shape) for x in problem[:3])
        return dq, dk, dv
    return select_backend(backend, problem).backward(problem, grad, out, lse)


def _fake_forward(backend: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments)
    return problem.q.new_empty(problem.q.shape), problem.empty_lse()


def _fake_backward(backend: str, grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> Gradients:
    dq, dk, dv = (x.new_empty(x.shape) for x in arguments[:3])
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, *tensors, ctx.tokens_per_frame, ctx.token_offset = inputs
    ctx.save_for_backward(*output, *tensors)


def _save_registered(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor, direct: bool = False) -> tuple[Tensor | None, ...]:
    backward = _backward if direct else torch.ops.mev_kernels.event_attention_backward.default
    grads = backward(ctx.backend, grad, *ctx.saved_tensors, ctx.tokens_per_frame, ctx.token_offset)
    return None, *grads, None, None, None, None, None


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError('event_attention has second derivatives only with backend="reference".')


torch.library.define(_FORWARD, f"(str backend, {_PROBLEM}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(_FORWARD, "default", _forward)
torch.library.register_fake(_FORWARD, _fake_forward)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_registered)

torch.library.define(
    _BACKWARD,
    f"(str backend, Tensor grad, Tensor out, Tensor lse, {_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(_BACKWARD, "default", _backward)
torch.library.register_fake(_BACKWARD, _fake_backward)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)

_forward_op = torch.ops.mev_kernels.event_attention.default


class _Eager(torch.autograd.Function):
    """The registered op's gradient with less Python around it: on a GPU, that Python takes longer than the kernels.

    The forward pass still calls the op, so that a dispatch mode, such as a checkpoint policy, sees it as one step.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward_op(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With gradients on, the caller wants a second derivative, which the registered op refuses in plain words.
        return _differentiate(ctx, grad, direct=_is_eager(grad) and not torch.is_grad_enabled())


def _is_eager(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(x) is Tensor and not x.is_meta


def run_op(backend: str, problem: Problem) -> Tensor:
    q, k, v = problem[:3]
    if _is_eager(q) and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _Eager.apply(backend, *problem)
    return _forward_op(backend, *problem)[0]
