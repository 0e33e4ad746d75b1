"""The fusions as their formulas, with no casts and no care for speed, and random arguments for them."""

import inspect
from functools import partial

import torch

from mev_kernels import block
from mev_kernels.check import compare
from mev_kernels.first_use import seeded_randn

FUSIONS = ("modulated_norm", "gated_residual", "residual_norm", "rms_norm_rope")
DIFFERENTIABLE = ("x", "update", "gate", "weight", "bias")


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


def random_arguments(fusion, device, dtype, shape, head_dim):
    """Arguments laid out as in Wan: x is a chunk of a wider tensor, and the modulation float32 rows of one table."""
    (batch, tokens, width), draw = shape, seeded_randn(device, torch.float32)
    gate, weight, bias = draw(batch, 1, 3, width).unbind(-2)
    angle = 3 * draw(1, tokens, 1, head_dim // 2).repeat_interleave(2, -1)
    arguments = {
        "x": (2 * draw(batch, tokens, 3, width) + 1).to(dtype)[:, :, 1],
        "update": draw(*shape).to(dtype),
        "gate": gate,
        "weight": draw(width).to(dtype) if fusion == "rms_norm_rope" else weight,
        "bias": bias,
        "cos": angle.cos(),
        "sin": angle.sin(),
        "eps": 0.01,  # large enough that leaving it out would show
    }
    return {name: arguments[name] for name in inspect.signature(globals()[fusion]).parameters}
