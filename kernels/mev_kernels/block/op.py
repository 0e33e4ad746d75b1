"""The Triton back end: its launches, and their gradients. Nothing here waits for the device."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mev_kernels.backends import wants_grad
from mev_kernels.block import kernels
from mev_kernels.triton_base import Launch, aligned, architecture_of, cdiv, empty_like, packed, registered

_SUMMING_PROGRAMS = 1024  # several for each of a large GPU's processors
_MIN_RUN = 8  # tokens for a program: with fewer, writing its partial sums would cost more than it saves
_OPERANDS = "Tensor? update, Tensor? gate, Tensor? weight, Tensor? bias"


def residual_norm(*arguments: Any) -> Sequence[Tensor]:
    return (_ResidualNorm.apply if wants_grad(*arguments[:5]) else _residual_norm)(*arguments)


def rms_norm_rope(*arguments: Any) -> Tensor:
    return (_RmsNormRope.apply if wants_grad(*arguments[:2]) else _rms_norm_rope)(*arguments)


@registered("residual_norm", f"(Tensor x, {_OPERANDS}, float eps) -> Tensor[]")
def _residual_norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, out = (None if operand is None else empty_like(x) for operand in (update, weight))
    _run(kernels.residual_norm_kernel, x, 1, (*_strided(x, update, gate, weight, bias), y, out, x.shape[1], eps))
    return [result for result in (y, out) if result is not None]


@registered("rms_norm_rope", "(Tensor x, Tensor weight, Tensor? cos, Tensor? sin, float eps) -> Tensor")
def _rms_norm_rope(x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, eps: float) -> Tensor:
    out = empty_like(x)
    arguments = (*_strided(x, weight), *_packed(cos, sin), out, x.shape[1], eps)
    _run(kernels.rms_norm_rope_kernel, x, 1, arguments, HEAD_DIM=_head_dim(cos))
    return out


class _ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        x, update, gate, weight, _, ctx.eps = arguments
        results = _residual_norm(*arguments)
        ctx.wanted, ctx.adds, ctx.norms = _wanted(ctx, arguments[:5]), update is not None, weight is not None
        ctx.save_for_backward(
            (results[0] if ctx.adds else x) if ctx.norms else None,
            update if ctx.needs_input_grad[2] else None,
            gate if ctx.needs_input_grad[1] else None,
            weight,
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        dy, dout = grads[0] if ctx.adds else None, grads[-1] if ctx.norms else None
        if (grad := dy if dout is None else dout) is None:
            return (None,) * 6
        like_x, like_update, *like_parameters, like_bias = [*ctx.wanted[:3], None, None] if dout is None else ctx.wanted
        saved, (run, parts) = ctx.saved_tensors, _partial_sums(grad, like_parameters)
        # An addition passes its gradient through, so dx can be dy, and an ungated update can share dx.
        dx = dy if dout is None else _empty_like(like_x, grad)
        shared = saved[2] is None and dx is not None and like_update is not None and like_update.dtype == dx.dtype
        written = [None if dout is None else dx, None if shared else _empty_like(like_update, grad), *parts]
        if any(buffer is not None for buffer in written):
            arguments = (*_strided(*saved), *_packed(dy, dout), *written, grad.shape[1], run, ctx.eps)
            _run(kernels.residual_norm_grad_kernel, grad, run, arguments)
        totals = *map(_total, parts, like_parameters), _total(dout, like_bias)
        return None if like_x is None else dx, dx if shared else written[1], *totals, None


class _RmsNormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.eps = arguments
        ctx.wanted = _wanted(ctx, arguments[:2])
        ctx.save_for_backward(*tensors)
        return _rms_norm_rope(*arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, cos, sin), (like_x, like_weight) = ctx.saved_tensors, ctx.wanted
        dx, (run, (parts,)) = _empty_like(like_x, x), _partial_sums(x, [like_weight])
        arguments = (*_strided(x, weight), *_packed(cos, sin, dout), dx, parts, x.shape[1], run, ctx.eps)
        _run(kernels.rms_norm_rope_grad_kernel, x, run, arguments, HEAD_DIM=_head_dim(cos))
        return dx, _total(parts, like_weight), None, None, None


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _wanted(ctx: Any, inputs: tuple[Any, ...]) -> list[_Like | None]:
    """The shape and dtype of each input that needs a gradient, without keeping its memory."""
    pairs = zip(inputs, ctx.needs_input_grad, strict=False)
    return [_Like(x.shape, x.dtype) if needed else None for x, needed in pairs]


def _run(kernel: Any, x: Tensor, run: int, arguments: tuple[Any, ...], **constants: int) -> None:
    """Give each program `run` of x's tokens."""
    batch, tokens, width = x.shape
    Launch(kernel, batch * cdiv(tokens, run), arguments, _options(width, architecture_of(x.device)) | constants).run()


@functools.cache
def _options(width: int, architecture: str) -> dict[str, int]:
    block = max(64, 1 << (width - 1).bit_length())
    warps = min(max(block // 512, 1), 16)  # 16 numbers a thread on NVIDIA and 8 in AMD's waves of 64
    options = {"WIDTH": width, "BLOCK": block, "num_warps": warps, "num_stages": 1}
    if architecture.startswith("sm_"):
        # More warps would leave each too few registers, and without a limit ptxas may spill to use fewer.
        options |= {"num_warps": min(warps, 8), "maxnreg": 255}
    return options


def _strided(*operands: Tensor | None) -> list[Any]:
    """Each operand, followed by its sample stride and its token stride, both counted in rows."""
    arguments: list[Any] = []
    for operand in operands:
        steps = None if operand is None else _steps(operand)
        if operand is not None and steps is None:
            operand = packed(operand)
            steps = _steps(operand)
        arguments += [operand, *(steps or (0, 0))]
    return arguments


def _steps(operand: Tensor) -> list[int] | None:
    """The two strides in rows, or None if the operand does not consist of whole, aligned rows."""
    shape, strides = operand.shape, operand.stride()
    sample, token = (0, 0) if len(shape) == 1 else (strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1))
    if ((width := shape[-1]) > 1 and strides[-1] != 1) or sample % width or token % width or not aligned(operand):
        return None
    return [sample // width, token // width]


def _packed(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else packed(tensor) for tensor in tensors]


def _head_dim(cos: Tensor | None) -> int:
    return 0 if cos is None else cos.shape[-1]


def _empty_like(like: _Like | None, x: Tensor) -> Tensor | None:
    return None if like is None else empty_like(x, dtype=like.dtype)


def _partial_sums(x: Tensor, wanted: Sequence[_Like | None]) -> tuple[int, list[Tensor | None]]:
    """How many tokens each program sums over, and a buffer of partial sums for each wanted parameter."""
    batch, tokens, width = x.shape
    per_token = [len(like.shape) == 3 and like.shape[1] > 1 for like in wanted if like is not None]
    run = max(_MIN_RUN, cdiv(batch * tokens, _SUMMING_PROGRAMS)) if per_token and not any(per_token) else 1
    shape = batch, cdiv(tokens, run), width
    return run, [None if like is None else x.new_empty(shape, dtype=torch.float32) for like in wanted]


def _total(parts: Tensor | None, like: _Like | None) -> Tensor | None:
    if parts is None or like is None:
        return None
    axes = [axis for axis in (0, 1) if len(like.shape) == 1 or like.shape[axis] == 1]
    return (parts.sum(axes, len(like.shape) > 1, dtype=torch.float32) if axes else parts).to(like.dtype)
