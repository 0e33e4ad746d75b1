"""A style LoRA's differences for entire tensors, kept at the strength that peft gives its low-rank factors."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.styles import base_parameters
from mev_wan.models.offload import is_offloaded


def strength_of(layer: Any, name: str) -> float:
    """The scale at which one of peft's layers applies the LoRA of this name, fused or not."""
    active = name in layer.active_adapters and not (layer.disable_adapters or layer.merged)
    return layer.scaling.get(name, 0.0) if active or name in layer.merged_adapters else 0.0


@dataclass
class _LoadedStyle:
    offsets: dict[str, Tensor]
    layer: Any  # one of peft's, which holds this style's strength
    applied: float = 0.0


@dataclass
class TensorOffsets:
    """The differences of a model's styles, by peft's name for each style."""

    styles: dict[str, _LoadedStyle] = field(default_factory=dict)
    originals: dict[str, Tensor] = field(default_factory=dict)

    def add(self, model: Any, name: str, offsets: dict[str, Tensor], layer: Any) -> None:
        """Call it once peft's `layer` has the style's factors. It takes the place of any style of that name."""
        self.follow(model, dropping=name)
        if offsets:
            self.styles[name] = _LoadedStyle(offsets, layer)
            self.follow(model)

    def follow(self, model: Any, dropping: str | None = None, fusing: bool = False) -> None:
        """Bring the parameters into line with peft: a style may have been scaled, turned off, fused or unloaded."""
        for name, style in list(self.styles.items()):
            loaded = name in getattr(model, "peft_config", ()) and name != dropping
            stays_fused = name in style.layer.merged_adapters and name != dropping and not fusing
            if not stays_fused:
                self._apply(model, style, strength_of(style.layer, name) if loaded else 0.0)
            if not loaded:  # a fused style stays in the weights
                for key in self.styles.pop(name).offsets.keys() & self.originals.keys():
                    del self.originals[key]

    def for_one_pass(self, model: Any) -> Any:
        """The model, unless `attention_kwargs={"scale": …}` has scaled its styles. Then a copy with scaled offsets."""
        if all(s.layer.merged or s.applied == strength_of(s.layer, name) for name, s in self.styles.items()):
            return model
        offsets = [each for style in self.styles.values() for each in style.offsets.items()]
        shared = model.context_group, *model.parameters(), *model.buffers(), *(offset for _, offset in offsets)
        memo, weights = {id(each): each for each in shared}, base_parameters(model)
        twin = copy.deepcopy(model, memo | {id(weights[name]): nn.Parameter(weights[name].data) for name, _ in offsets})
        twin.style_offsets.follow(twin)
        return twin

    @torch.no_grad()
    def _apply(self, model: nn.Module, style: _LoadedStyle, strength: float) -> None:
        if strength == style.applied:
            return
        if is_offloaded(model):
            raise InputError("this LoRA changes norms or biases: load and scale it before enabling offload")
        parameters = base_parameters(model)
        for name in style.offsets:
            weight, styles = parameters[name], [other for other in self.styles.values() if name in other.offsets]
            old = sum(other.applied * other.offsets[name] for other in styles).to(weight.device)  # type: ignore[union-attr]
            new = old + (strength - style.applied) * style.offsets[name].to(weight.device)
            original = self.originals.get(name)
            # Subtracting would leave rounding behind, so start from the original unless something else has changed it.
            if original is None or not torch.equal((original.to(old.device) + old).to(weight.dtype), weight):
                original = self.originals[name] = (weight - old).to(weight.dtype)
            weight.data = (original.to(new.device) + new).to(weight.dtype)  # not in place: another model may share it
        style.applied = strength


def _then_follow(call: Callable[..., None]) -> Callable[..., None]:
    @wraps(call)
    def following(model: Any, *args: Any, **kwargs: Any) -> None:
        call(model, *args, **kwargs)
        model.style_offsets.follow(model)

    return following


class WithOffsets:
    """For a diffusers model: each of its calls that changes a LoRA's strength changes that LoRA's offsets too."""

    style_offsets: TensorOffsets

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
        self.style_offsets.follow(self, fusing=True)
