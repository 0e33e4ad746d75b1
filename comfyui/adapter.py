"""An event adapter on ComfyUI's Wan. Its LoRA goes to ComfyUI's patcher, and its branch is kept beside the model."""

import copy
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mev_wan.errors import InputError, located
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters import settings
from mev_wan.models.adapters.bindings import set_bindings
from mev_wan.models.adapters.styles import for_comfyui, original_name
from mev_wan.nn import LowRankEventAttention, TemporalCrossAttention

from .passes import ADAPTER, patched, wan_of

EXPERTS = ("high noise", "low noise")
_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")
_LINEARS = (*(f"attn{n}.{layer}" for n in (1, 2) for layer in _ATTENTION), "ffn.net.0.proj", "ffn.net.2")
_MATRICES = (*(f"{layer}.weight" for layer in _LINEARS), "scale_shift_table")  # a block's, by diffusers' names


class Adapter(nn.Module):
    """All but the LoRA, under the file's names. It stays on the CPU, so ComfyUI has nothing more to offload."""

    def __init__(self, design: settings.AdapterDesign, wan: Any) -> None:
        super().__init__()
        self.design, rank = design, design.branch_rank
        full_rank = partial(TemporalCrossAttention, wan.dim, wan.num_heads, eps=wan.eps)
        make = partial(LowRankEventAttention, wan.dim, rank) if rank else full_rank
        with torch.device("meta"):
            self.blocks = nn.ModuleList(nn.ModuleDict({"event_attn": make()}) for _ in wan.blocks if rank != 0)
        in_text = design.text_binding if design.captions_in_text else None
        set_bindings(self, None if rank == 0 else design.event_preset, in_text)

    def branch(self, block: str, like: Tensor) -> Any:
        """A copy of a block's branch on the device, or None. VACE's control blocks have none."""
        if not (self.blocks and block.startswith("blocks.")):
            return None
        layer = self.get_submodule(f"{block}.event_attn")
        moved = {id(w): w.to(like.device, None if w is layer.gate else like.dtype) for w in layer.parameters()}
        return copy.deepcopy(layer, moved)


def load_adapter(model: Any, folder: Path, expert: str, allow_other_base: bool) -> Any:
    from comfy.sd import load_lora_for_models

    wan, (_, config) = wan_of(model), settings.find_adapter(folder)
    design, sizes = config.design, (wan.num_layers, wan.num_heads, wan.dim // wan.num_heads, wan.ffn_dim, wan.text_dim)
    shape = dict(zip(settings.SHAPE_KEYS, (*sizes, wan.in_dim), strict=True))
    config.check_shape(folder, "this model", shape, allow_other_base)
    with open_tensors(folder / settings.WEIGHTS) as file:
        halves = settings.split_experts({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    with located(folder):
        if design.event_preset == "flat":
            raise InputError("a `flat` adapter is a LoRA for one prompt: export it for ComfyUI's own LoRA loader")
        weights = _weights_for(model, halves, expert, allow_other_base, config.base)
        _check_tensors(wan, weights, adapter := Adapter(design, wan))
    adapter.requires_grad_(False).eval().load_state_dict(weights, strict=False, assign=True)
    model, _ = load_lora_for_models(model, None, for_comfyui(weights, config), 1.0, 0.0)
    return patched(model, ADAPTER, adapter)


def _weights_for(model: Any, halves: list[dict[str, Tensor]], expert: str, other: bool, base: str) -> dict[str, Tensor]:
    """The tensors that were trained on this model, of one transformer's or of Wan2.2's two experts'."""
    if expert != "auto" and len(halves) > 1:
        halves = [halves[EXPERTS.index(expert)]]
    found = _probe(model)
    probes = [half.pop(settings.PROBE, found[:0])[: len(found)] for half in halves]
    fitting = [half for half, stored in zip(halves, probes, strict=True) if _agree(stored, found)]
    if not found.any():
        logging.getLogger(__name__).warning("All the model's weights are quantised, so only its shape was checked.")
    elif not fitting and not other:
        advice = "to try it on a fine-tune of that base, turn on `allow_other_base`"
        raise InputError(f"made for {base}, and this model has other weights; {advice}")
    if len(fitting or halves) > 1:
        raise InputError("this model's weights do not tell which of Wan2.2's experts it is: choose an `expert`")
    return (fitting or halves)[0]


def _probe(model: Any) -> Tensor:
    """The first rows of `base_probe`, which are the blocks'. A weight that a LoRA is merged into has a backup."""
    weights, rows = dict(model.model.named_parameters()), []
    for name in sorted(f"blocks.{n}.{matrix}" for n in range(wan_of(model).num_layers) for matrix in _MATRICES):
        if (key := f"diffusion_model.{original_name(name)}") in weights:
            weight = model.backup[key].weight if key in model.backup else weights[key]
            plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
            rows.append(settings.probe_row(weight) if plain else torch.zeros(16))
    return torch.stack(rows)


def _agree(stored: Tensor, found: Tensor) -> bool:
    """A row that was once float8, whatever its dtype is now, may differ by that rounding."""
    for dtype in (torch.float8_e5m2, torch.float8_e4m3fn) if stored.shape == found.shape else ():
        rounded = (found.to(dtype).float() == found).all(1, keepdim=True) & found.any(1, keepdim=True)
        step = torch.finfo(dtype).eps * stored.abs().clamp(min=torch.finfo(dtype).tiny)
        found = torch.where(rounded & ((found - stored).abs() <= 0.6 * step), stored, found)
    return settings.probes_agree(stored, found)


def _check_tensors(wan: Any, weights: dict[str, Tensor], adapter: Adapter) -> None:
    """ComfyUI's loader would skip a LoRA's tensor that does not fit, with only a line in its log."""
    rank, layers = adapter.design.lora_rank, dict(wan.named_modules())
    shapes = {name: tuple(weight.shape) for name, weight in adapter.named_parameters()}
    for name in {name.partition(".lora_")[0] for name in weights if ".lora_" in name}:
        if hasattr(layer := layers.get(original_name(name), wan), "in_features"):
            shapes[f"{name}.lora_A.weight"] = rank, layer.in_features
            shapes[f"{name}.lora_B.weight"] = layer.out_features, rank
    for name in sorted(shapes.keys() | weights.keys()):
        if name not in weights or shapes.get(name) != weights[name].shape:
            raise InputError(f"{name} is missing, or does not fit this model and the settings in {settings.CONFIG}")
    if broken := settings.first_not_finite(weights):
        raise InputError(f"{broken} is not finite")
