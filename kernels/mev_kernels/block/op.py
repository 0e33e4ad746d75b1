"""The Triton back end under autograd. It is imported only when a call selects it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mev_kernels.backends import wants_grad
from mev_kernels.block import launch
from mev_kernels.triton_base import registered

_residual_norm = registered(
    "residual_norm",
    "(Tensor x, Tensor? update, Tensor? gate, Tensor? weight, Tensor? bias, float eps) -> Tensor[]",
    launch.residual_norm,
)
_rms_norm_rope = registered(
    "rms_norm_rope", "(Tensor x, Tensor weight, Tensor? cos, Tensor? sin, float eps) -> Tensor", launch.rms_norm_rope
)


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
        if dy is None and dout is None:
            return (None,) * 6
        wanted = [*ctx.wanted[:3], None, None] if dout is None else ctx.wanted
        return *launch.residual_norm_grad(ctx.saved_tensors, dy, dout, wanted, ctx.eps), None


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
        return *launch.rms_norm_rope_grad(ctx.saved_tensors, dout, ctx.wanted, ctx.eps), None, None, None


def _wanted(ctx: Any, inputs: tuple[Any, ...]) -> list[launch.Like | None]:
    """The shape and dtype of each input that needs a gradient, without keeping its memory."""
    pairs = zip(inputs, ctx.needs_input_grad, strict=False)
    return [launch.Like(x.shape, x.dtype) if needed else None for x, needed in pairs]


def residual_norm(*arguments: Any) -> Sequence[Tensor]:
    return (_ResidualNorm.apply if wants_grad(*arguments[:5]) else _residual_norm)(*arguments)


def rms_norm_rope(*arguments: Any) -> Tensor:
    return (_RmsNormRope.apply if wants_grad(*arguments[:2]) else _rms_norm_rope)(*arguments)
