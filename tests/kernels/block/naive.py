"""The fusions as their formulas, with no casts and no care for speed. Give them float64."""

from functools import partial

import torch

from mev_kernels import block
from mev_kernels.block.check import DIFFERENTIABLE
from mev_kernels.check import compare


def modulated_norm(x, weight, bias, eps):
    return _unit(x - x.mean(-1, keepdim=True), eps) * weight + bias


def gated_residual(x, update, gate):
    return x + update * (1 if gate is None else gate)


def residual_norm(x, update, gate, weight, bias, eps):
    y = gated_residual(x, update, gate)
    return y, modulated_norm(y, weight, bias, eps)


def rms_norm_rope(x, weight, cos, sin, eps):
    y = _unit(x, eps) * weight
    if cos is None or sin is None:
        return y
    heads = y.unflatten(-1, (-1, cos.shape[-1]))
    channel = torch.arange(cos.shape[-1], device=x.device)
    quarter_turned = heads[..., channel ^ 1] * (channel % 2 * 2 - 1)  # each pair (a, b) becomes (−b, a)
    return (heads * cos + quarter_turned * sin).flatten(2)


def _unit(x, eps):
    return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt()


def relative_errors(fusion, arguments, backend, trained=DIFFERENTIABLE):
    """A back end against these formulas, on each output and on the gradient of each `trained` argument."""
    exact = {name: x.double() if torch.is_tensor(x) else x for name, x in arguments.items()}
    return compare(
        partial(getattr(block, fusion), **arguments, backend=backend),
        partial(globals()[fusion], **exact),
        **{name: x for name, x in arguments.items() if name in trained and x is not None},
    )
