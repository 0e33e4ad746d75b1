"""A transformer that diffusers' folder loader cannot read: a file as ComfyUI and Wan's own code store it (safetensors,
scaled float8 or GGUF), or a folder of FastWan or TurboWan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import GGUFQuantizationConfig
from diffusers.loaders.single_file_utils import load_single_file_checkpoint
from torch import Tensor

from mev_wan.errors import InputError, first_line, located
from mev_wan.models.folder import check_transformer_file
from mev_wan.models.wan.checkpoint_keys import renamed, sparse_kind, weight_files

_PREFIX = "model.diffusion_model."  # of the transformer's weights, in a file that may hold a VAE and a text encoder too
_SCALES = (".scale_weight", ".weight_scale")
_FOR_FLOAT8_PRODUCTS = ("scaled_fp8", ".comfy_quant", ".scale_input", ".input_scale")


def load_transformer(load: Callable[..., Any], path: Path, **options: Any) -> Any:
    """`load` is diffusers' `from_single_file` for our class. Every weight is used, or the checkpoint is refused."""
    if not path.is_dir():
        check_transformer_file(path)
    dtype = options.get("dtype", options.get("torch_dtype")) or torch.float32
    if isinstance(options.get("device_map"), torch.device):  # diffusers reads only `device` here
        options["device"] = options.pop("device_map")
    if path.suffix == ".gguf":
        options.setdefault("quantization_config", GGUFQuantizationConfig(compute_dtype=dtype))
    with located(path):
        try:
            shards = (load_single_file_checkpoint(str(file)) for file in weight_files(path))
            weights = _plain_weights({name: weight for shard in shards for name, weight in shard.items()}, dtype)
            if (kind := sparse_kind(weights, path)) is None:
                weights = {name: weight for name, weight in weights.items() if not sparse_kind([name])}
            count = len(weights)
            model = load(weights, event_preset=None, sparse_attention=kind, **options)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            cause = "it lacks some of the weights" if "meta tensor" in str(error) else first_line(error)
            raise InputError(f"not a transformer for this model ({cause})") from None
        if spare := count - len(model.state_dict()):
            raise InputError(f"not a transformer for this model, which has no place for {spare} of its weights")
    return model


def _plain_weights(stored: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """The transformer's weights alone, with any float8 scales multiplied in."""
    stored = {name.removeprefix(_PREFIX): w for name, w in stored.items() if name.startswith(_PREFIX)} or stored
    weights = {renamed(name): w for name, w in stored.items() if not name.endswith(_FOR_FLOAT8_PRODUCTS)}
    for key in [name for name in weights if name.endswith(_SCALES)]:
        scale, name = weights.pop(key), key.rpartition(".")[0] + ".weight"
        weight = weights[name]
        if not (weight.is_floating_point() and scale.is_floating_point() and scale.numel() in (1, len(weight))):
            raise InputError(f"{name} is quantised in a way that is not read here; use a bf16, fp16, fp8 or GGUF file")
        weights[name] = (weight.float() * scale.float().view(-1, *[1] * (weight.ndim - 1))).to(dtype)
    if (patches := weights.get("patch_embedding.weight")) is not None and patches.ndim == 2:  # TurboDiffusion's
        weights["patch_embedding.weight"] = patches.unflatten(1, (-1, 1, 2, 2))
    return weights
