"""The host's side of the kernels: layouts, grids and buffers. Nothing here waits for the device."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_kernels.block import kernels
from mev_kernels.triton_base import Launch, aligned, architecture_of, cdiv, empty_like, packed

_SUMMING_PROGRAMS = 1024  # several for each of a large GPU's processors
_MIN_RUN = 8  # tokens for a program: with fewer, writing its partial sums would cost more than it saves


class Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def residual_norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, out = (None if operand is None else empty_like(x) for operand in (update, weight))
    arguments = (*_strided(x, update, gate, weight, bias), y, out, x.shape[1], eps)
    _run(kernels.residual_norm_kernel, x, 1, arguments)
    return [result for result in (y, out) if result is not None]


def residual_norm_grad(
    saved: Sequence[Tensor | None], dy: Tensor | None, dout: Tensor | None, wanted: Sequence[Like | None], eps: float
) -> list[Tensor | None]:
    """The gradients of x, update, gate, weight and bias, each like its entry in `wanted`.

    `saved` holds the norm's input, the update, the gate and the weight, as far as those gradients need them.
    """
    grad = dy if dout is None else dout
    assert grad is not None
    like_x, like_update, *like_parameters, like_bias = wanted
    run, parts = _partial_sums(grad, like_parameters)
    # An addition passes its gradient through, so dx can be dy, and an ungated update can share dx.
    dx = dy if dout is None else _empty_like(like_x, grad)
    shared = saved[2] is None and dx is not None and like_update is not None and like_update.dtype == dx.dtype
    written = [None if dout is None else dx, None if shared else _empty_like(like_update, grad), *parts]
    if any(buffer is not None for buffer in written):
        arguments = (*_strided(*saved), *_packed(dy, dout), *written, grad.shape[1], run, eps)
        _run(kernels.residual_norm_grad_kernel, grad, run, arguments)
    totals = *map(_total, parts, like_parameters), _total(dout, like_bias)
    return [None if like_x is None else dx, dx if shared else written[1], *totals]


def rms_norm_rope(x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, eps: float) -> Tensor:
    out = empty_like(x)
    arguments = (*_strided(x, weight), *_packed(cos, sin), out, x.shape[1], eps)
    _run(kernels.rms_norm_rope_kernel, x, 1, arguments, HEAD_DIM=_head_dim(cos))
    return out


def rms_norm_rope_grad(
    saved: Sequence[Tensor], dout: Tensor, wanted: Sequence[Like | None], eps: float
) -> list[Tensor | None]:
    """The gradients of x and weight, each like its entry in `wanted`."""
    (x, weight, cos, sin), (like_x, like_weight) = saved, wanted
    dx, (run, (parts,)) = _empty_like(like_x, x), _partial_sums(x, [like_weight])
    arguments = (*_strided(x, weight), *_packed(cos, sin, dout), dx, parts, x.shape[1], run, eps)
    _run(kernels.rms_norm_rope_grad_kernel, x, run, arguments, HEAD_DIM=_head_dim(cos))
    return [dx, _total(parts, like_weight)]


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


def _empty_like(like: Like | None, x: Tensor) -> Tensor | None:
    return None if like is None else empty_like(x, dtype=like.dtype)


def _partial_sums(x: Tensor, wanted: Sequence[Like | None]) -> tuple[int, list[Tensor | None]]:
    """How many tokens each program sums over, and a buffer of partial sums for each wanted parameter."""
    batch, tokens, width = x.shape
    per_token = [len(like.shape) == 3 and like.shape[1] > 1 for like in wanted if like is not None]
    run = max(_MIN_RUN, cdiv(batch * tokens, _SUMMING_PROGRAMS)) if per_token and not any(per_token) else 1
    shape = batch, cdiv(tokens, run), width
    return run, [None if like is None else x.new_empty(shape, dtype=torch.float32) for like in wanted]


def _total(parts: Tensor | None, like: Like | None) -> Tensor | None:
    if parts is None or like is None:
        return None
    axes = [axis for axis in (0, 1) if len(like.shape) == 1 or like.shape[axis] == 1]
    return (parts.sum(axes, len(like.shape) > 1, dtype=torch.float32) if axes else parts).to(like.dtype)
