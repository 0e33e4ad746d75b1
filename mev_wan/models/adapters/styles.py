"""Style LoRAs for Wan, in the layouts that trainers write. Every tensor of a file is applied, or it is refused.

The low-rank factors go to peft, through diffusers. Differences for entire tensors, such as norms, biases and modulation
tables, have no place there: see `loaded_styles.py`.
"""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download, list_repo_files
from torch import Tensor, nn

from mev_wan.errors import InputError, first_line
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters.branch import is_quantised
from mev_wan.models.adapters.settings import AdapterConfig
from mev_wan.models.folder import HUB_OPTIONS

# diffusers' names, and those of Wan's original code, which ComfyUI, musubi and DiffSynth keep.
_ORIGINAL_NAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "condition_embedder.": "",
    "image_embedder.norm1": "img_emb.proj.0",
    "image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "image_embedder.ff.net.2": "img_emb.proj.3",
    "image_embedder.norm2": "img_emb.proj.4",
    "norm2": "norm3",
    "embedder.linear_1": "embedding.0",
    "embedder.linear_2": "embedding.2",
    "time_proj": "time_projection.1",
    "proj_out": "head.head",
    "scale_shift_table": "modulation",
}
_KEY = re.compile(
    r"(?:base_model\.|model\.|pipe\.|dit\.|diffusion_model\.|transformer\.|lora_unet_+|lora_transformer_|lycoris_)*"
    r"(?P<layer>.*?)\.?(?P<part>lora[_.](?:A|B|down|up|magnitude_vector)|lokr_w[12](?:_[ab])?|alpha|diff(?:_[bm])?)"
    r"(?:\.(?!weight|bias)\w+)?(?:\.weight|(?P<bias>\.bias))?"  # peft may leave the adapter's name in the key
)
_PARTS = {"lora_down": "lora_A", "lora_up": "lora_B"}
_OFFSETS = {"diff": ".weight", "diff_b": ".bias", "lora_B.bias": ".bias", "diff_m": ".scale_shift_table"}
_IMAGE_LAYER = re.compile(r"[kv]_img|img_emb|add_[kv]_proj|norm_added_k|image_embedder")
KEYS_NAMED = 5

logger = logging.getLogger(__name__)


class Style(NamedTuple):
    factors: dict[str, Tensor]  # for diffusers, with alpha multiplied in
    offsets: dict[str, Tensor]  # to add to the parameters of these names


def original_name(name: str) -> str:
    """A layer's or a parameter's name in Wan's original code."""
    if name.startswith("vace_"):
        name = name.replace("proj_in", "before_proj").replace("proj_out", "after_proj")
    for ours, theirs in _ORIGINAL_NAMES.items():
        name = name.replace(ours, theirs)
    return "head.modulation" if name == "modulation" else name


def for_comfyui(tensors: dict[str, Tensor], config: AdapterConfig) -> dict[str, Tensor]:
    renamed = {}
    for name, weight in tensors.items():
        if ".lora_" in name:
            name = original_name(name).replace("lora_A", "lora_down").replace("lora_B", "lora_up")
            renamed[f"diffusion_model.{name}"] = weight
            renamed[f"diffusion_model.{name.partition('.lora_')[0]}.alpha"] = torch.tensor(config.design.lora_alpha)
    return renamed


def find_style(source: str | Path, weight_name: str | None = None, subfolder: str | None = None, **hub: Any) -> Path:
    """The file that `load_lora_weights`' arguments name: itself, or one in a folder or a Hub repo."""
    path, hub = Path(source).expanduser(), {key: hub[key] for key in HUB_OPTIONS if key in hub}
    if path.is_dir() or not (path.exists() or path.suffix == ".safetensors"):
        if weight_name is None:
            access = {key: hub.get(key) for key in ("revision", "token")}
            try:
                files = (
                    Path(path, subfolder or "").glob("*") if path.is_dir() else list_repo_files(str(source), **access)
                )
            except (OSError, ValueError) as error:
                cause = first_line(error)
                raise InputError(f"{source}: no such LoRA file, and the Hub did not supply it ({cause})") from None
            found = [Path(file).name for file in files if Path(file).suffix == ".safetensors"]
            usual = [name for name in found if name == "pytorch_lora_weights.safetensors"]
            if len(usual or found) != 1:
                raise InputError(f"{source}: it holds {len(found)} .safetensors files, so name one with weight_name")
            (weight_name,) = usual or found
        if path.is_dir() or not weight_name.endswith(".safetensors"):
            path = path / (subfolder or "") / weight_name
        else:
            path = Path(hf_hub_download(str(source), weight_name, subfolder=subfolder, **hub))
    if path.suffix != ".safetensors":
        raise InputError(f"{path}: a LoRA must be a .safetensors file; pickled weights are never loaded")
    return path


def read_style(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's tensors, and peft's settings for them from wherever its trainer put those."""
    with open_tensors(path) as file:
        tensors, header = file.get_tensors(), file.metadata() or {}
    text = header.get("lora_adapter_metadata") or header.get("lora_config")  # diffusers'; finetrainers'
    if not text and path.stem == "adapter_model" and (beside := path.with_name("adapter_config.json")).is_file():
        text = beside.read_bytes()
    try:
        return tensors, {key.removeprefix("transformer."): value for key, value in json.loads(text or "{}").items()}
    except (ValueError, AttributeError):
        raise InputError(f"{path}: its LoRA settings are not a JSON object") from None


def fit_style(model: Any, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> Style:
    """Check each tensor against `model`, and give it diffusers' name."""
    parameters = base_parameters(model)
    layers = {  # GGUF packs each row of a weight into bytes
        name.removesuffix(".weight"): tuple(getattr(weight, "quant_shape", weight.shape))
        for name, weight in parameters.items()
        if name.endswith(".weight")
    }
    names = {"head": "", "": ""}  # musubi writes underscores for dots, so all names are compared in that form
    for name in {*parameters, *(name.rpartition(".")[0] for name in parameters)}:
        names |= {spelling.replace(".", "_"): name for spelling in (name, original_name(name))}

    found: dict[str, dict[str, Tensor]] = {}
    unknown = []
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None or (layer := names.get(match["layer"].replace(".", "_"))) is None:
            unknown.append(key)
            continue
        if not tensor.float().isfinite().all():
            raise InputError(f"{key} is not finite")
        if match["part"].startswith(("lora", "lokr")) and not (tensor.ndim and tensor.numel()):
            raise InputError(f"{key} cannot be part of a LoRA: its shape is {list(tensor.shape)}")
        part = match["part"].replace(".", "_")
        part = _PARTS.get(part, part) + (match["bias"] or "")
        if found.setdefault(layer, {}).setdefault(part, tensor) is not tensor:
            raise InputError(f"{key} gives {layer} a second {part}")
    if found and unknown and model.config.image_dim is None and all(map(_IMAGE_LAYER.search, unknown)):
        # lightx2v's LoRA for Wan2.2's image model has these, which are left over from Wan2.1.
        logger.warning("%d of the LoRA's tensors are left out: this model has no image layers for them", len(unknown))
    elif unknown or not found:
        listed = ", ".join(unknown[:KEYS_NAMED]) + (f" and {more} more" if (more := len(unknown[KEYS_NAMED:])) else "")
        raise InputError(f"not a LoRA for this model: nothing matches {listed}" if unknown else "it holds no tensors")

    style = Style({}, {})
    for layer, parts in found.items():
        scale = _scale(layer, parts, settings)
        for part in parts.keys() & _OFFSETS.keys():
            name = layer if layer in parameters and part != "diff_b" else (layer + _OFFSETS[part]).lstrip(".")
            offset = parts.pop(part).float() * (scale if part == "lora_B.bias" else 1)
            if name not in parameters or offset.squeeze().shape != parameters[name].squeeze().shape:
                raise InputError(f"not a LoRA for this model: {layer}.{part} fits no tensor of it")
            if is_quantised(parameters[name]):
                raise InputError(f"{layer}.{part} cannot be added to a quantised weight")
            if offset.any():
                style.offsets[name] = style.offsets.get(name, 0) + offset.view(parameters[name].shape)
        if parts:
            style.factors.update(_factors(layer, parts, layers.get(layer), scale))
    if not style.factors:  # a style's strength is read from one of peft's layers
        rows, columns = layers["proj_out"]
        zeros = {"lora_A": torch.zeros(1, columns), "lora_B": torch.zeros(rows, 1)}
        style.factors.update(_factors("proj_out", zeros, layers["proj_out"], 1))
    return style


def _scale(layer: str, parts: dict[str, Tensor], settings: Mapping[str, Any]) -> float:
    """alpha / rank. It takes the layer's own alpha out of `parts`."""
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        stated = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), settings.get("lora_alpha"))
        alpha = parts.pop("alpha", stated)
        if alpha is not None and not math.isfinite(alpha := float(alpha)):
            raise ValueError(alpha)
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError, re.error) as error:
        raise InputError(f"{layer}: its alpha or alpha_pattern gives no finite number ({first_line(error)})") from None
    down = next((parts[name] for name in ("lora_A", "lokr_w2_b", "lokr_w1_b") if name in parts), None)
    if alpha is None or down is None:
        return 1.0
    return alpha / len(down) ** (0.5 if settings.get("use_rslora") else 1)


def _factors(layer: str, parts: dict[str, Tensor], shape: tuple[int, ...] | None, scale: float) -> dict[str, Tensor]:
    if shape is None or len(shape) < 2:
        raise InputError(f"not a LoRA for this model: {layer}.{min(parts)} is not on a linear layer")
    if all(part.startswith("lokr") for part in parts):
        first = min(parts)
        return {f"transformer.{layer}.{part}": w * scale if part == first else w for part, w in parts.items()}
    if odd := parts.keys() - {"lora_magnitude_vector"} ^ {"lora_A", "lora_B"}:
        raise InputError(f"{layer}.{min(odd)} is {'not supported' if min(odd) in parts else 'missing'}")
    down, up = parts["lora_A"], parts["lora_B"]
    for part, size, fits in (("A", down[:1].numel(), math.prod(shape[1:])), ("B", len(up), shape[0])):
        if size != fits:
            raise InputError(f"made for a model of another size: {layer}.lora_{part} has {size} channels, not {fits}")
    if up[:1].numel() != len(down):
        raise InputError(f"{layer}: lora_A has rank {len(down)}, and lora_B {up[:1].numel()}")
    down, up = down.view(-1, *shape[1:]), up.view(len(up), -1, *[1] * (len(shape) - 2))
    factors = {"lora_A.weight": down.float(), "lora_B.weight": up.float() * scale}
    magnitude = {part: w for part, w in parts.items() if part == "lora_magnitude_vector"}
    return {f"transformer.{layer}.{part}": w for part, w in (factors | magnitude).items()}


def base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    named = ((name.replace(".base_layer", ""), weight) for name, weight in model.named_parameters())
    return {name: weight for name, weight in named if not re.search(r"\.(lora_|lokr_|event_)", name)}
