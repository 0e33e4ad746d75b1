"""Offloaded and layerwise-cast weights are real only inside their own module's forward pass."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from mev_wan.errors import InputError

if TYPE_CHECKING:
    from diffusers import WanPipeline


def enable_offload(pipe: "WanPipeline", mode: str, device: torch.device) -> None:
    """Keep the weights in RAM, and bring to `device` one model, one group (a block) or one layer at a time."""
    if mode == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif mode == "sequential":
        from accelerate import cpu_offload

        # diffusers' own call gives every device an index, and on "cpu:0" accelerate's hooks fail.
        for model in filter(None, (pipe.text_encoder, pipe.transformer, pipe.transformer_2, pipe.vae)):
            cpu_offload(model, device, offload_buffers=True)
    elif mode == "group":
        from diffusers.hooks import apply_group_offloading

        apply_group_offloading(pipe.text_encoder, device, offload_type="leaf_level")
        for transformer in filter(None, (pipe.transformer, pipe.transformer_2)):
            transformer.enable_group_offload(device, num_blocks_per_group=1)
        pipe.vae.to(device)  # it is small, and would be fetched again for every latent frame
    else:
        raise InputError(f"unknown offload {mode!r}: choose from model, group, sequential")


def is_offloaded(model: nn.Module) -> bool:
    return any(_has_weight_hook(module) for module in model.modules())


def _has_weight_hook(module: nn.Module) -> bool:
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    accelerate_offload = getattr(getattr(module, "_hf_hook", None), "offload", False)
    return accelerate_offload or "group_offloading" in hooks or "layerwise_casting" in hooks
