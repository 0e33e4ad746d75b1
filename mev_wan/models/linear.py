"""Linear layers with fewer passes over their activations."""

from typing import Any

import torch
from torch import Tensor, nn


def bare_linear(module: Any) -> nn.Linear | None:
    """The layer whose weights alone give `module`'s result: no hook must run, and no LoRA is left to add."""
    if is_hooked(module):
        return None
    if hasattr(module, "base_layer"):
        return bare_linear(module.base_layer) if module.merged and not module.disable_adapters else None
    return module if type(module) is nn.Linear and type(module.weight) is nn.Parameter else None


def is_hooked(module: nn.Module) -> bool:
    """Offload hooks replace `forward` on the instance, and fetch the weights only there."""
    return "forward" in vars(module) or bool(module._forward_pre_hooks or module._forward_hooks)


def frozen_linear_with_lora(rows: Tensor, layer: nn.Linear, down: Tensor, up: Tensor) -> Tensor:
    """layer(rows) + rows·downᵀ·upᵀ, all in one dtype, with no gradient for `layer`.

    Either way round, the large product adds to the small one as it is written, which costs it nothing.
    """
    y = _LowRankPart.apply(rows, down, up, layer.weight, layer.bias)
    # It comes after everything is saved, so a checkpoint that ends here never recomputes it.
    y.detach().addmm_(rows.detach(), layer.weight.T)
    return y


class _LowRankPart(torch.autograd.Function):
    """Forwards, the bias and the LoRA. Backwards, the whole layer."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        low = rows @ down.T
        ctx.save_for_backward(rows, low, down, up, weight)
        return nn.functional.linear(low, up, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, down, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the saved product has no graph for
            low = rows @ down.T
        low_grad = grad @ up
        rows_grad = (low_grad @ down).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        return rows_grad, low_grad.T @ rows, grad.T @ low, None, None
