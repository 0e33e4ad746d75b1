"""The style LoRAs that a model holds. peft has their low-rank factors. Their differences for entire tensors, such as
norms and biases, are added to the weights here, at the strength that peft gives the factors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.adapters.styles import base_parameters
from mev_wan.models.offload import is_offloaded


@dataclass
class LoadedStyle:
    name: str  # peft's
    file: StyleLora
    offsets: dict[str, Tensor]  # by the parameter that each is added to
    layer: Any  # one of peft's, which holds this style's strength
    applied: float = 0.0  # the strength between passes: a call's `scale` changes peft's while a pass runs

    @property
    def strength(self) -> float:
        active = self.name in self.layer.active_adapters and not (self.layer.disable_adapters or self.layer.merged)
        return self.layer.scaling.get(self.name, 0.0) if active or self.name in self.layer.merged_adapters else 0.0


def _then_follow(call: Callable[..., None]) -> Callable[..., None]:
    @wraps(call)
    def following(model: Any, *args: Any, **kwargs: Any) -> None:
        call(model, *args, **kwargs)
        model.follow_peft()

    return following


class WithStyles:
    """For a diffusers model: each of its calls that changes a LoRA's strength changes that LoRA's offsets too."""

    style_loras: dict[str, LoadedStyle]
    fused_styles: list[LoadedStyle]  # fused and then unloaded, so they stay in the weights
    unstyled: dict[str, Tensor]  # the parameters that have offsets, as they were without them

    set_adapter = _then_follow(PeftAdapterMixin.set_adapter)
    set_adapters = _then_follow(PeftAdapterMixin.set_adapters)
    enable_adapters = _then_follow(PeftAdapterMixin.enable_adapters)
    disable_adapters = _then_follow(PeftAdapterMixin.disable_adapters)
    delete_adapters = _then_follow(PeftAdapterMixin.delete_adapters)
    enable_lora = _then_follow(PeftAdapterMixin.enable_lora)
    disable_lora = _then_follow(PeftAdapterMixin.disable_lora)
    unfuse_lora = _then_follow(PeftAdapterMixin.unfuse_lora)
    unload_lora = _then_follow(PeftAdapterMixin.unload_lora)

    def fuse_lora(self: Any, *args: Any, **kwargs: Any) -> None:
        for layer in self.modules():  # peft merges in place, and the model given to `from_wan` holds the same memory
            for weight in layer.base_layer.parameters() if hasattr(layer, "base_layer") else ():
                weight.data = weight.data.clone()
        PeftAdapterMixin.fuse_lora(self, *args, **kwargs)
        self.follow_peft(fusing=True)

    def add_style(self: Any, name: str, file: StyleLora, offsets: dict[str, Tensor]) -> None:
        """Call it once peft has the style's factors. It takes the place of any style of that name."""
        if name in self.style_loras:
            self._apply_offsets(self.style_loras[name], 0.0)
        layer = next(layer for layer in self.modules() if name in getattr(layer, "scaling", ()))
        self.style_loras[name] = LoadedStyle(name, file, offsets, layer)
        self.follow_peft()

    def follow_peft(self, fusing: bool = False) -> None:
        """Bring the offsets into line with peft, where a style may have been scaled, turned off, fused or unloaded."""
        for name, style in list(self.style_loras.items()):
            loaded, fused = name in getattr(self, "peft_config", ()), name in style.layer.merged_adapters
            if fusing or not fused:
                self._apply_offsets(style, style.strength if loaded else 0.0)
            if not loaded:
                del self.style_loras[name]
                self.unstyled = {key: weight for key, weight in self.unstyled.items() if key not in style.offsets}
                if fused:
                    self.fused_styles.append(LoadedStyle(name, style.file, {}, None, style.applied))

    def for_one_pass(self: Any) -> Any:
        """The model, unless `attention_kwargs={"scale": …}` has scaled its styles. Then a copy with scaled offsets."""
        styles = [style for style in self.style_loras.values() if style.offsets]
        if all(style.layer.merged or style.applied == style.strength for style in styles):
            return self
        offsets = [each for style in styles for each in style.offsets.items()]
        shared = self.context_group, *self.parameters(), *self.buffers(), *(offset for _, offset in offsets)
        memo, weights = {id(each): each for each in shared}, base_parameters(self)
        twin = copy.deepcopy(self, memo | {id(weights[name]): nn.Parameter(weights[name].data) for name, _ in offsets})
        twin.follow_peft()
        return twin

    @torch.no_grad()
    def _apply_offsets(self: Any, style: LoadedStyle, strength: float) -> None:
        if style.offsets and strength != style.applied:
            if is_offloaded(self):
                raise InputError("this LoRA changes norms or biases: load and scale it before enabling offload")
            parameters = base_parameters(self)
            for name, offset in style.offsets.items():
                weight, original = parameters[name], self.unstyled.get(name)
                terms = [s.applied * s.offsets[name] for s in self.style_loras.values() if name in s.offsets]
                old = torch.stack(terms).sum(0).to(weight.device)
                new = old + (strength - style.applied) * offset.to(weight.device)
                # Subtracting would leave rounding behind, so start from the original, unless the weight has changed.
                if original is None or not torch.equal((original.to(old.device) + old).to(weight.dtype), weight):
                    original = self.unstyled[name] = (weight - old).to(weight.dtype)
                weight.data = (original.to(new.device) + new).to(weight.dtype)  # not in place: it may be shared
        style.applied = strength
