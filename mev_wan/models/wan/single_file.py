"""A transformer in one file, as ComfyUI and Wan's own code store it: safetensors, scaled float8 or GGUF."""

from pathlib import Path
from typing import Any

import torch
from diffusers import GGUFQuantizationConfig, WanTransformer3DModel
from diffusers.loaders.single_file_utils import load_single_file_checkpoint
from torch import Tensor

from mev_wan.errors import InputError, first_line, located
from mev_wan.extras import require
from mev_wan.models.folder import check_transformer_file

_PREFIX = "model.diffusion_model."  # of the transformer's weights, in a file that may hold a VAE and a text encoder too
_SCALES = (".scale_weight", ".weight_scale")
_FOR_FLOAT8_PRODUCTS = ("scaled_fp8", ".comfy_quant", ".scale_input", ".input_scale")
_MISSED_BY_DIFFUSERS = {"img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed"}


def load_transformer_file(path: Path, **options: Any) -> WanTransformer3DModel:
    """`options` are those of diffusers' `from_single_file`. Every weight of the file is used, or it is refused."""
    check_transformer_file(path)
    dtype = options.get("dtype", options.get("torch_dtype")) or torch.float32
    if path.suffix == ".gguf":
        require("gguf", "quantised")
        options.setdefault("quantization_config", GGUFQuantizationConfig(compute_dtype=dtype))
    with located(path):
        try:
            weights = _plain_weights(load_single_file_checkpoint(str(path)), dtype)
            count = len(weights)
            model = WanTransformer3DModel.from_single_file(weights, **options)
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
    weights = {_MISSED_BY_DIFFUSERS.get(n, n): w for n, w in stored.items() if not n.endswith(_FOR_FLOAT8_PRODUCTS)}
    for key in [name for name in weights if name.endswith(_SCALES)]:
        scale, name = weights.pop(key), key.rpartition(".")[0] + ".weight"
        weight = weights[name]
        if not (weight.is_floating_point() and scale.is_floating_point() and scale.numel() in (1, len(weight))):
            raise InputError(f"{name} is quantised in a way that is not read here; use a bf16, fp16, fp8 or GGUF file")
        weights[name] = (weight.float() * scale.float().view(-1, *[1] * (weight.ndim - 1))).to(dtype)
    return weights
