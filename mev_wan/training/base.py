"""The Wan model that an adapter trains over: what is refused before its weights load, and loading it."""

from functools import partial
from pathlib import Path
from typing import Literal

import torch
from diffusers import TorchAoConfig
from torch import nn
from torch.utils.checkpoint import checkpoint

from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.models.folder import ENCODERS, ModelFolder
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.training.cache.manifest import Manifest
from mev_wan.training.cache.sources import trainable


def experts_of(model: ModelFolder) -> list[str]:
    """The folders of its transformers. Wan2.2's A14B has one for high noise, then one for low."""
    check_dense(model.name, trainable(model).sparse_attention())
    if not (model.path / "transformer_2").is_dir():
        return ["transformer"]
    if not 0 < (model.config("").get("boundary_ratio") or 0) < 1:
        raise InputError(f"model {model.name}: it has two experts, and model_index.json has no boundary_ratio for them")
    return ["transformer", "transformer_2"]


def check_dense(name: str, sparse_attention: str | None) -> None:
    if sparse_attention:
        raise InputError(
            f"{name} uses {sparse_attention.upper()}, whose backward pass is too slow to train with. "
            "Train on the Wan that it was distilled from, and give it that adapter"
        )


def check_cache(model: ModelFolder, cache: Path, manifest: Manifest) -> None:
    # A cache made from this Hub repo is not compared with it, so a training node need not fetch the 23 GB encoder.
    same_repo = model.hub_options is not None and model.name == manifest.model
    if not same_repo and model.fingerprint(*ENCODERS) != manifest.encoders:
        raise InputError(
            f"{cache}: prepared with {manifest.model}, and the VAE or text encoder of {model.name} "
            "differs from that; prepare it again"
        )


def load_experts(
    model: ModelFolder, dtype: torch.dtype, quantise: Literal["int8"] | None, checkpointing: bool, keep_attention: bool
) -> list[MEVWanTransformer3DModel]:
    parts, options = experts_of(model), {}
    if quantise:
        require("torchao", "quantised")
        from torchao.quantization import Int8WeightOnlyConfig

        options["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig(version=2))
    folder = model.fetch(parts)
    load = partial(MEVWanTransformer3DModel.from_pretrained, dtype=dtype, event_preset=None, **options)
    experts = [load(folder / part) for part in parts]
    for expert in experts if checkpointing else ():
        expert.enable_gradient_checkpointing(None if keep_attention else partial(checkpoint, use_reentrant=False))
    return experts


@torch.inference_mode(False)  # or weights moved during `Trainer.validate` would fail in a later `fit`
def move_frozen(model: nn.Module, device: torch.device | str) -> None:
    """Move all but the trained weights, which stay with their gradients and the optimizer's state."""
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if not weight.requires_grad:
                setattr(layer, name, nn.Parameter(weight.to(device), requires_grad=False))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, buffer.to(device))


def working_dtype_of(model: nn.Module) -> torch.dtype:
    """That of the base's first layer. diffusers' `dtype` may name a table that stays float32."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d))
    return next((layer.weight.dtype for layer in layers if layer.weight.element_size() > 1), torch.float32)
