"""Each of the block's fusions, against the expression that stock's block evaluates in its place."""

from collections.abc import Callable
from functools import partial

import torch
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from mev_kernels import block
from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload, tensor_workload
from mev_wan.diagnostics.bench.results import OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig

Expression = Callable[..., Tensor | Outputs]

EPS = 1e-6


def modulated_norm(trial: Trial, rig: Rig) -> Contest:
    scale, shift = _modulation(rig), _modulation(rig)

    def stock(x: Tensor) -> Tensor:
        return (layer_norm(x.float(), x.shape[-1:], eps=EPS) * (1 + scale) + shift).type_as(x)

    return _contest(trial, rig, lambda x: block.modulated_norm(x, 1 + scale, shift, EPS), stock)


def gated_residual(trial: Trial, rig: Rig) -> Contest:
    gate = _modulation(rig)
    return _contest(trial, rig, partial(block.gated_residual, gate=gate), partial(_stock_residual, gate=gate), takes=2)


def residual_norm(trial: Trial, rig: Rig) -> Contest:
    """The step from self-attention to text attention."""
    gate, weight, bias = _modulation(rig), _modulation(rig).flatten(), _modulation(rig).flatten()

    def stock(x: Tensor, update: Tensor) -> Outputs:
        y = _stock_residual(x, update, gate)
        return y, layer_norm(y.float(), y.shape[-1:], weight, bias, EPS).type_as(y)

    ours = partial(block.residual_norm, gate=gate, weight=weight, bias=bias, eps=EPS)
    return _contest(trial, rig, ours, stock, takes=2, gives=2)


def rms_norm_rope(trial: Trial, rig: Rig) -> Contest:
    weight, head_dim = rig.randn(rig.widths.dim), rig.widths.head_dim
    cos, sin = WanRotaryPosEmbed(head_dim, (1, 2, 2), max_seq_len=1024).to(rig.device)(inputs.latents(trial, rig))

    def stock(x: Tensor) -> Tensor:
        heads = rms_norm(x, x.shape[-1:], weight.to(x.dtype), EPS).unflatten(2, (-1, head_dim))
        even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.empty_like(heads)
        turned[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
        turned[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., 0::2]
        return turned.flatten(2)

    return _contest(trial, rig, lambda x: block.rms_norm_rope(x, weight, cos, sin, EPS), stock)


def _stock_residual(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    return (x.float() + update * gate).type_as(x)


def _modulation(rig: Rig) -> Tensor:
    return rig.randn(1, 1, rig.widths.dim).float()


def _contest(trial: Trial, rig: Rig, ours: Expression, stock: Expression, takes: int = 1, gives: int = 1) -> Contest:
    """For expressions from `takes` hidden states to `gives` of them."""
    states = [rig.randn(1, trial.tokens, rig.widths.dim) for _ in range(takes)]
    grads = [torch.randn_like(states[0]) for _ in range(gives * trial.backward)]

    def workload(expression: Expression, dtype: torch.dtype = rig.dtype) -> Workload:
        return tensor_workload(expression, [x.to(dtype) for x in states], [x.to(dtype) for x in grads] or None)

    contenders = [
        Contender(STOCK, lambda: workload(stock)),
        Contender(OURS, lambda: workload(ours)),
        Contender(f"{STOCK} compiled", lambda: workload(torch.compile(stock, fullgraph=True)), compiles=True),
    ]
    note = (
        f"Ours is the default back end: {'Triton' if rig.on_gpu else 'on the CPU, the portable path'}. Gradients go to "
        "the hidden states alone, as in a LoRA step. Errors are against stock's expression in float32."
    )
    return Contest(contenders, lambda: workload(stock, torch.float32).run(), note)
