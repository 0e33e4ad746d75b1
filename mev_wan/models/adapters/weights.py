"""An adapter's weights, on any host: a LoRA on its projections, and the event branch."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters.bindings import check_bindings
from mev_wan.models.adapters.branch import is_quantised
from mev_wan.models.adapters.lora import add_lora, is_ours, remove_lora
from mev_wan.models.adapters.settings import (
    CONFIG,
    EXPERT_PREFIXES,
    PROBE,
    SHAPE_KEYS,
    WEIGHTS,
    AdapterConfig,
    AdapterDesign,
    first_not_finite,
    probe_row,
    probes_agree,
    split_experts,
    write_adapter,
)
from mev_wan.models.offload import is_offloaded

LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
_FILE_NAMES = {".base_layer": "", ".event_down": ".lora_A.weight", ".event_up": ".lora_B.weight"}
# Style LoRAs, fused copies, and what sparse attention and VACE add to Wan's weights.
_NOT_THE_BASES = re.compile(r"\.lora_|\.lokr_|\.(to_qkv|to_kv|to_added_kv|to_gate_compress|proj_l)\.|vace_")


def add_adapter(model: Any, design: AdapterDesign) -> None:
    """Give `MEVWanTransformer3DModel` an untrained adapter in the place of any that it has."""
    model.unfuse_qkv_projections()  # a fused copy would miss the LoRA, even once that is merged
    preset = None if design.event_preset == "flat" else design.event_preset
    model.set_event_branch(preset, design.branch_rank, design.captions_in_text, design.text_binding)
    complete_adapter(model, design, LORA_TARGETS)
    remove_lora(model.vace_blocks)  # so that Wan's adapters fit VACE


def complete_adapter(model: Any, design: AdapterDesign, usual_targets: Sequence[str]) -> None:
    """Put a new LoRA beside the model's event branch, and freeze all but those two."""
    remove_lora(model)
    if design.lora_rank:
        unmatched = add_lora(model, design.lora_targets or usual_targets, design.lora_rank, design.lora_alpha)
        if design.lora_targets and unmatched:
            raise InputError(f"lora_targets: no linear layer's name ends in {unmatched[0]}")
    model.requires_grad_(False)
    for parameter in adapter_parameters(model).values():
        parameter.requires_grad_()
    model.event_adapter = new_adapter(design)


def adapter_of(model: nn.Module) -> AdapterConfig | None:
    """The settings of the model's event branch and LoRA, trained or not. Every model that has either has these."""
    return getattr(model, "event_adapter", None)


def new_adapter(design: AdapterDesign) -> AdapterConfig:
    """The settings of an untrained adapter. `config_of` fills in its base model when it is saved."""
    return AdapterConfig(base="", base_shape={}, design=design)


def design_of(model: nn.Module) -> AdapterDesign:
    if (adapter := adapter_of(model)) is None:
        raise InputError("this transformer has no event branch: call add_event_branch or load_event_adapter first")
    return adapter.design


def config_of(model: Any, base: str, shape_keys: Sequence[str] = SHAPE_KEYS, **more: Any) -> AdapterConfig:
    """The settings to save with the model's adapter. `more` holds other fields of `AdapterConfig`."""
    fields = {"design": design_of(model), "base": base, "base_shape": {key: model.config[key] for key in shape_keys}}
    return AdapterConfig.model_validate(model.event_adapter.model_dump() | fields | more)


def adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in the file, where the LoRA's are diffusers' usual `….lora_A.weight`."""
    return {_file_name(name): parameter for name, parameter in model.named_parameters() if is_ours(name)}


def base_probe(model: Any) -> Tensor:
    """A few values from each of the base's matrices. Unlike a hash, they tell bases apart in any dtype.

    A quantised matrix gives zeros, which are not compared: Wan's modulation tables are never quantised.
    """
    unstyled = getattr(model, "unstyled", {})
    matrices = {
        _file_name(name): unstyled.get(_file_name(name), weight)
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not is_ours(name) and not _NOT_THE_BASES.search(name)
    }
    return torch.stack([torch.zeros(16) if is_quantised(w) else probe_row(w) for _, w in sorted(matrices.items())])


def adapter_tensors(*experts: nn.Module) -> dict[str, Tensor]:
    """What the adapter's file holds, for one transformer or for Wan2.2's two."""
    tensors: dict[str, Tensor] = {}
    for prefix, model in zip(EXPERT_PREFIXES, experts, strict=False):
        design_of(model)
        if is_offloaded(model):
            raise InputError("save the event adapter before enabling offload or layerwise casting")
        if any(getattr(layer, "merged_adapters", None) for layer in model.modules()):
            raise InputError("a style LoRA is fused, so the adapter would not load on its base: call unfuse_lora()")
        check_bindings(model)
        own = {name: weight.detach().cpu() for name, weight in adapter_parameters(model).items()}
        tensors |= {prefix + name: tensor for name, tensor in (own | {PROBE: base_probe(model)}).items()}
    return tensors


def save_adapter(folder: Path, config: AdapterConfig, tensors: dict[str, Tensor]) -> None:
    """Write a new folder, all or nothing."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it already holds something; choose another folder")
    with atomic_path(folder, durable=True) as draft:
        write_adapter(draft, config, tensors)


def load_adapter(
    models: Sequence[Any],
    folder: Path,
    config: AdapterConfig,
    base: str,
    allow_other_base: bool = False,
    add: Callable[[Any, AdapterDesign], None] = add_adapter,
) -> None:
    """Check the adapter against the model, known to the user as `base`, and only then change the model.

    `models` is one transformer, or Wan2.2's two experts. One expert alone takes the half that was trained on it.
    """
    with open_tensors(folder / WEIGHTS) as file:
        halves = split_experts(file.get_tensors())
    if len(halves) < len(models):
        raise InputError(f"{folder}: it was trained on one transformer, and {base} has two experts")
    if len(halves) > len(models) and not (halves := [half for half in halves if _is_base(models[0], half)][:1]):
        raise InputError(f"{folder}: made for the two experts of {config.base}, and {base} is neither")
    for expert, weights in zip(models, halves, strict=True):
        if is_offloaded(expert):
            raise InputError("load the event adapter before enabling offload or layerwise casting")
        config.check_shape(folder, base, expert.config, allow_other_base)
        if not allow_other_base and not _is_base(expert, weights):
            raise InputError(
                f"{folder}: made for {config.base}, and {base} has other weights; "
                "to try it on a fine-tune of that base, pass `allow_other_base=True`"
            )
        weights.pop(PROBE, None)
        _check_tensors(expert, weights, config.design, add, folder / WEIGHTS)
    for expert, weights in zip(models, halves, strict=True):
        with torch.random.fork_rng(devices=[]):  # the new layers' random start is overwritten at once
            add(expert, config.design)
        expert.event_adapter = config.model_copy(update={"design": design_of(expert)})
        with torch.no_grad():
            for name, parameter in adapter_parameters(expert).items():
                parameter.copy_(weights[name])


def _is_base(model: Any, weights: dict[str, Tensor]) -> bool:
    return probes_agree(weights.get(PROBE, torch.empty(0)), base_probe(model))


def _check_tensors(
    model: Any, weights: dict[str, Tensor], design: AdapterDesign, add: Callable[..., None], path: Path
) -> None:
    with torch.device("meta"):
        twin = type(model).from_config({k: v for k, v in model.config.items() if k != "quantization_config"})
        add(twin, design)
    shapes = {name: parameter.shape for name, parameter in adapter_parameters(twin).items()}
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights or shapes.get(name) != weights[name].shape:
            raise InputError(f"{path}: {name} is missing, or does not fit the settings in {CONFIG}")
    if broken := first_not_finite(weights):
        raise InputError(f"{path}: {broken} is not finite")


def _file_name(name: str) -> str:
    for in_model, in_file in _FILE_NAMES.items():
        name = name.replace(in_model, in_file)
    return name
