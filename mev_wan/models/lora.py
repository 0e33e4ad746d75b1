"""peft's LoRA layers, with less work: one accumulating product, or in sampling none at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from mev_wan.models.linear import bare_linear, frozen_linear_with_lora, is_hooked
from mev_wan.models.offload import is_offloaded

MAX_ROUNDING = 0.05  # of an update, for it to be merged


class AccumulatingLoraLinear(LoraLinear):
    """y += s·B(A(x)) in place. peft casts x, scales and adds in passes of their own, each over a whole activation."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = _plain_adapters(self)
        if args or kwargs or len(names) != 1 or x.ndim < 2 or any(map(is_hooked, self._factors(names[0]))):
            return super().forward(x, *args, **kwargs)
        down, up = self._factors(names[0])
        rows = x.flatten(0, -2)
        device, base = x.device.type, None if torch.compiler.is_compiling() else bare_linear(self.base_layer)
        dtype = torch.get_autocast_dtype(device) if not x.is_meta and torch.is_autocast_enabled(device) else x.dtype
        frozen = base is not None and all(w.dtype == dtype and not w.requires_grad for w in base.parameters())
        if base is not None and frozen and isinstance(self.lora_dropout[names[0]], nn.Identity):
            factors = down.weight.to(dtype), (up.weight * self.scaling[names[0]]).to(dtype)
            return frozen_linear_with_lora(rows.to(dtype), base, *factors).unflatten(0, x.shape[:-1])
        y = self.base_layer(rows)
        low_rank = nn.functional.linear(self.lora_dropout[names[0]](rows).to(y.dtype), down.weight.to(y.dtype))
        return y.addmm_(low_rank, up.weight.to(y.dtype).T, alpha=self.scaling[names[0]]).unflatten(0, x.shape[:-1])

    def _factors(self, name: str) -> tuple[nn.Linear, nn.Linear]:
        return self.lora_A[name], self.lora_B[name]


@contextmanager
def merged_lora(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this, LoRAs are part of the weights that are on `device`. Afterwards those are as before, bit for bit."""
    originals = []
    try:
        for layer in () if is_offloaded(model) else model.modules():
            if isinstance(layer, LoraLinear) and (names := _plain_adapters(layer)):
                weight = layer.base_layer.weight
                if type(weight) is not nn.Parameter or weight.device != device or weight.element_size() == 1:
                    continue  # sharded, elsewhere or quantised
                base = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
                merged = base.clone()
                for name in names:
                    up, down = (part[name].weight.detach().to(merged) for part in (layer.lora_B, layer.lora_A))
                    merged.addmm_(up, down, alpha=layer.scaling[name])
                rounded = merged.to(weight.dtype)
                if rounded is not merged and (rounded - merged).norm() > MAX_ROUNDING * (merged - base).norm():
                    continue  # bfloat16 would round much of so small an update away
                with torch.inference_mode(False):  # or the restored weight could never be trained through again
                    originals.append((layer, weight.data.cpu()))  # off the GPU, which has no room for two copies
                weight.data, layer.merged_adapters = rounded, names
        yield
    finally:
        with torch.inference_mode(False):
            for layer, original in originals:
                weight = layer.base_layer.weight
                weight.data, layer.merged_adapters = original.to(weight.device), []


def _plain_adapters(layer: LoraLinear) -> list[str]:
    """The layer's active LoRAs, or none if any is more than s·B·A."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    special = any(name in layer.lora_variant or layer.lora_bias[name] for name in names)
    return [] if special or layer.merged or layer.disable_adapters else names
