"""Counts launches and bytes for each fusion and for stock Wan's eager expressions. It needs no GPU.

Everything runs on meta tensors, at Wan 1.3B's shape in bfloat16. An op or kernel that would touch memory counts as
one launch, which reads each input and writes each output once. These are counts, not timings.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mev_kernels import block
from mev_kernels.block import functions, launch, op, portable
from mev_kernels.block.check import DIFFERENTIABLE, FUSIONS

_aten = torch.ops.aten
_FREE = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided, _aten._unsafe_view}
_WRITE_ONLY = {_aten.copy_, _aten.zero_, _aten.fill_, _aten.zeros_like, _aten.new_zeros}


class Stock:
    """The ops that diffusers' WanTransformerBlock and WanAttnProcessor run, under the fusions' names."""

    @staticmethod
    def modulated_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return (F.layer_norm(x.float(), x.shape[-1:], eps=eps) * weight + bias).type_as(x)

    @staticmethod
    def gated_residual(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        return (x.float() + update * gate).type_as(x)

    @staticmethod
    def residual_norm(
        x: Tensor, update: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        y = Stock.gated_residual(x, update, gate)
        return y, Stock.modulated_norm(y, weight, bias, eps)

    @staticmethod
    def rms_norm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        heads = F.rms_norm(x, x.shape[-1:], weight, eps).unflatten(2, (-1, cos.shape[-1]))
        even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin, turned = cos[..., 0::2], sin[..., 1::2], torch.empty_like(heads)
        turned[..., 0::2] = even * cos - odd * sin
        turned[..., 1::2] = even * sin + odd * cos
        return turned.flatten(2)


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "aten" and not func.is_view and func.overloadpacket not in _FREE:
            self.count(args[func.overloadpacket in _WRITE_ONLY :], result)
        return result

    def count(self, *tensors: Any) -> None:
        self.launches += 1
        for x in tree_leaves(tensors):
            if isinstance(x, Tensor):
                stored = [size for size, step in zip(x.shape, x.stride(), strict=True) if step]  # less any broadcast
                self.bytes += torch.Size(stored).numel() * x.element_size()


def count_passes(fusion: str, side: str, trained: Collection[str], tokens: int = 32760) -> tuple[Traffic, Traffic]:
    """The forward and the backward pass of `side`: "stock", "torch" or "triton"."""
    function = getattr(Stock if side == "stock" else block, fusion)
    x = torch.empty(1, tokens, 1536, dtype=torch.bfloat16, device="meta")
    row, table = torch.empty(1, 1, 1536, device="meta"), torch.empty(1, tokens, 1, 128, device="meta")
    weight = x[0, 0] if fusion == "rms_norm_rope" else row
    tensors = {"x": x, "update": x, "gate": row, "weight": weight, "bias": row, "cos": table, "sin": table}
    arguments = {
        name: tensors[name].detach().requires_grad_(name in trained)
        for name in inspect.signature(function).parameters
        if name in tensors
    }
    leaves = [tensor for tensor in arguments.values() if tensor.requires_grad]
    eps = {} if fusion == "gated_residual" else {"eps": 1e-6}
    with (
        patch.object(functions, "select_backend", lambda *_: op if side == "triton" else portable),
        patch.object(launch, "architecture_of", lambda device: "any"),
        # A GPU runs RMSNorm as one op each way, and meta tensors as many. LayerNorm moves what that one op does.
        patch.object(F, "rms_norm", lambda x, shape, weight, eps: F.layer_norm(x, shape, weight, None, eps)),
    ):
        forward, result = _counted(lambda: function(**arguments, **eps))
        outs = tree_leaves(result)
        backward, _ = _counted(lambda: torch.autograd.grad(outs, leaves, [torch.empty_like(x) for _ in outs]))
    return forward, backward


def _counted(run: Callable[[], Any]) -> tuple[Traffic, Any]:
    traffic = Traffic()
    with traffic, patch.object(launch.Launch, "run", lambda call: traffic.count(call.arguments)):
        return traffic, run()


def main() -> None:
    print("| fusion | pass | stock | `torch` | `triton` | stock's bytes / `triton`'s |\n|---|---|---|---|---|---|")
    for fusion in FUSIONS:
        lora, full = (
            [count_passes(fusion, side, trained) for side in ("stock", "torch", "triton")]
            for trained in (("x", "update"), DIFFERENTIABLE)
        )
        for name, sides, index in (("forward", lora, 0), ("backward, LoRA", lora, 1), ("backward, all", full, 1)):
            counts = [passes[index] for passes in sides]
            cells = " | ".join(f"{count.launches} / {count.bytes / 1e6:,.0f}" for count in counts)
            print(f"| `{fusion}` | {name} | {cells} | {counts[0].bytes / counts[2].bytes:.1f} |")


if __name__ == "__main__":
    main()
