"""The blocks' large products in float8, with a scale for each token and for each row of a weight."""

import re
from typing import Any

import torch
from torch import Tensor

from mev_kernels.float8 import quantise_rows
from mev_wan.errors import InputError, first_line
from mev_wan.models.adapters.lora import Update, merge, updates_of
from mev_wan.runtime import device_name

DEVICES = ("cuda",)  # a CPU only emulates float8, and is slower for it
LAYERS = re.compile(r"attn1\.to_[qkv]|attn2\.to_q|attn[12]\.to_out\.0|ffn\.net\.(0\.proj|2)|to_gate_compress")


class Float8Linear:
    """A stand-in for a linear layer, which keeps a float8 copy of its weight."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        (self.values, self.scales), self.bias = quantise_rows(weight), bias

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """With `gelu`, x first goes through that activation, in the pass that rounds it."""
        values, scales = quantise_rows(x.flatten(0, -2), gelu)
        operands = values, self.values.T, scales, self.scales.T, self.bias
        return torch._scaled_mm(*operands, out_dtype=self.bias.dtype, use_fast_accum=True).unflatten(0, x.shape[:-1])


def float8_linears(block: Any, device: torch.device, steady: bool) -> dict[str, Float8Linear]:
    """Stand-ins with any LoRAs merged in. Unless `steady`, style LoRAs may be rescaled, so their layers get none."""
    found = {}
    for name, layer in block.named_modules():
        base = getattr(layer, "base_layer", layer)
        if LAYERS.fullmatch(name) and (steady or base is layer) and (updates := updates_of(layer)) is not None:
            updates = [Update(down.to(device), up.to(device), scale) for down, up, scale in updates]
            weight = base.weight.to(device)
            found[name] = Float8Linear(merge(weight.float(), updates) if updates else weight, base.bias.to(device))
    return found


def check_float8(device: torch.device, dtype: torch.dtype) -> None:
    """One small product shows whether this device and this torch can do them."""
    refusal = f'`quantise="fp8"` needs an NVIDIA GPU of sm_89 or later, in bfloat16, and this is {device_name(device)}'
    if device.type not in DEVICES:
        raise InputError(refusal)
    try:
        x = torch.ones(16, 16, device=device, dtype=dtype)
        values, scales = quantise_rows(x, backend="torch")
        torch._scaled_mm(values, values.T, scales, scales.T, x[0], out_dtype=dtype, use_fast_accum=True)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{refusal} in {str(dtype).removeprefix('torch.')} ({first_line(error)})") from None
