"""An adapter's weights: a LoRA on its host's projections, and the whole event branch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters.lora import add_lora, remove_lora
from mev_wan.models.adapters.settings import (
    CONFIG,
    WEIGHTS,
    AdapterDesign,
    AdapterHeader,
    first_not_finite,
    write_adapter,
)
from mev_wan.models.offload import is_offloaded
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel

LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
FILE_NAMES = {".base_layer": "", ".event_down": ".lora_A.weight", ".event_up": ".lora_B.weight"}
PROBE = "base_probe"
_NOT_THE_BASES = (".event_", ".lora_", ".lokr_", ".to_qkv.", ".to_kv.", ".to_added_kv.")
PROBE_TOLERANCE = 0.01  # loading in bfloat16 moves a weight by at most 0.4%


def add_adapter(model: MEVWanTransformer3DModel, design: AdapterDesign) -> None:
    """Give Wan an untrained adapter in the place of any that it has, and make that alone trainable."""
    model.unfuse_qkv_projections()  # a fused copy would miss the LoRA, even once that is merged
    model.add_event_branch(None if design.event_preset == "flat" else design.event_preset)
    complete_adapter(model, design, LORA_TARGETS)


def complete_adapter(model: Any, design: AdapterDesign, lora_targets: Sequence[str]) -> None:
    """Put a new LoRA beside the model's event branch, and freeze all but those two."""
    remove_lora(model)
    if design.lora_rank:
        add_lora(model, lora_targets, design.lora_rank, design.lora_alpha)
    model.requires_grad_(False)
    for parameter in adapter_parameters(model).values():
        parameter.requires_grad_()


def adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in the file, where the LoRA's are diffusers' usual `….lora_A.weight`."""
    return {_file_name(name): parameter for name, parameter in model.named_parameters() if ".event_" in name}


def base_probe(model: Any) -> Tensor:
    """A few values from each of the base's matrices. Unlike a hash, they tell bases apart in any dtype."""
    unstyled = model.style_offsets.originals if hasattr(model, "style_offsets") else {}
    matrices = {
        _file_name(name): unstyled.get(_file_name(name), weight).detach().flatten()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not any(part in name for part in _NOT_THE_BASES)
    }
    return torch.stack([w[torch.arange(16) * len(w) // 16].float().cpu() for _, w in sorted(matrices.items())])


def save_adapter(folder: Path, config: AdapterHeader, tensors: dict[str, Tensor]) -> None:
    """Write a new folder, all or nothing."""
    with atomic_path(folder, durable=True) as draft:
        write_adapter(draft, config, tensors)


def load_adapter(
    model: Any,
    folder: Path,
    config: AdapterHeader,
    base: str,
    allow_other_base: bool = False,
    add: Callable[[Any, AdapterDesign], None] = add_adapter,
) -> None:
    """Check the adapter against `model`, known to the user as `base`, and only then change the model."""
    if is_offloaded(model):
        raise InputError("load the event adapter before enabling offload or layerwise casting")
    config.check_shape(folder, base, model.config)
    with open_tensors(folder / WEIGHTS) as file:
        weights = file.get_tensors()
    probe, expected_probe = weights.pop(PROBE, torch.empty(0)), base_probe(model)
    same_base = probe.shape == expected_probe.shape and bool(
        ((probe - expected_probe).norm(dim=1) <= PROBE_TOLERANCE * probe.norm(dim=1)).all()
    )
    if not same_base and not allow_other_base:
        raise InputError(
            f"{folder}: made for {config.base}, and {base} has other weights; "
            "to try it on a fine-tune of that base, pass allow_other_base=True (--allow-other-base)"
        )
    with torch.device("meta"):
        twin = type(model).from_config(model.config)
        add(twin, config.design)
    shapes = {name: parameter.shape for name, parameter in adapter_parameters(twin).items()}
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights or shapes.get(name) != weights[name].shape:
            raise InputError(f"{folder / WEIGHTS}: {name} is missing, or does not fit the settings in {CONFIG}")
    if broken := first_not_finite(weights):
        raise InputError(f"{folder / WEIGHTS}: {broken} is not finite")

    add(model, config.design)
    with torch.no_grad():
        for name, parameter in adapter_parameters(model).items():
            parameter.copy_(weights[name])


def _file_name(name: str) -> str:
    for in_model, in_file in FILE_NAMES.items():
        name = name.replace(in_model, in_file)
    return name
