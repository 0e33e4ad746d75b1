"""The fusions in torch's own ops: few passes when run eagerly, and plain real arithmetic for the compiler."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mev_kernels.backends import accumulation_dtype


def residual_norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    """The residual sum if there is an update, then its norm if there is a weight."""
    results, precise = [], accumulation_dtype(x.dtype)
    if update is not None:
        x = (x + update if gate is None else torch.addcmul(x, update, gate.to(precise))).to(x.dtype)
        results.append(x)
    if weight is not None and bias is not None:
        results.append(_layer_norm(x.to(precise), weight.to(precise), bias.to(precise), eps).to(x.dtype))
    return results


def rms_norm_rope(x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, eps: float) -> Tensor:
    precise = accumulation_dtype(x.dtype)
    y = _rms_norm(x.to(precise), weight.to(precise), eps)
    if cos is not None and sin is not None:
        y = _rotated(y, cos[..., 0::2].to(precise), sin[..., 1::2].to(precise))
    return y.to(x.dtype)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    if weight.numel() == bias.numel() == width:
        return F.layer_norm(x, (width,), weight.flatten(), bias.flatten(), eps)
    normed = F.layer_norm(x, (width,), eps=eps)
    return torch.addcmul(bias, normed, weight, out=normed) if _may_overwrite() else torch.addcmul(bias, normed, weight)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.compiler.is_compiling():  # on a GPU, torch 2.11 garbles F.rms_norm's width if that is symbolic
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
    if not x.is_cpu:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    # On the CPU F.rms_norm is not one op, and writes out every square before it takes their mean.
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return _scaled(x * torch.rsqrt(mean_square + eps), weight)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = x.unflatten(-1, (-1, cos.shape[-1], 2))
    if torch.compiler.is_compiling():  # Inductor generates no code for complex numbers
        even, odd = pairs.unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(2)
    return torch.view_as_real(_scaled(torch.view_as_complex(pairs.contiguous()), torch.complex(cos, sin))).flatten(2)


def _scaled(temporary: Tensor, factor: Tensor) -> Tensor:
    return temporary.mul_(factor) if _may_overwrite() else temporary * factor


def _may_overwrite() -> bool:
    """With gradients on, autograd or a checkpoint policy may be keeping our temporaries."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())
