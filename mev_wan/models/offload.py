"""Offload, and how to detect it: offloaded or layerwise-cast weights are usable only in their module's own pass."""

from typing import Any

import torch
from torch import nn


def place_pipeline(pipe: Any, offload: str, device: torch.device) -> None:
    """Put the weights on `device`, apart from those that the offload keeps in RAM and fetches when they are needed."""
    from accelerate import cpu_offload
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module
    from diffusers.hooks import apply_group_offloading

    if offload == "model":
        pipe.enable_model_cpu_offload(device=device)
        return
    if offload == "sequential":
        # diffusers' own call gives every device an index, and on "cpu:0" accelerate's hooks fail.
        for model in filter(None, (pipe.text_encoder, pipe.image_encoder, *pipe.experts)):
            cpu_offload(model, device, offload_buffers=True)
        add_hook_to_module(pipe.vae, AlignDevicesHook(device))  # diffusers learns the device from each part's hook
    elif offload != "none":
        apply_group_offloading(pipe.text_encoder, device, offload_type="leaf_level")
    if offload == "group":
        for model in pipe.experts:
            model.enable_group_offload(device, num_blocks_per_group=1)
    # The VAE is small, and would be fetched again for every latent frame.
    for model in (pipe.text_encoder, *pipe.experts, pipe.vae, pipe.image_encoder):
        if model is not None and not is_offloaded(model):
            model.to(device)


def is_offloaded(model: nn.Module) -> bool:
    return any(_has_weight_hook(module) for module in model.modules())


def _has_weight_hook(module: nn.Module) -> bool:
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    accelerate_offload = getattr(getattr(module, "_hf_hook", None), "offload", False)
    return accelerate_offload or "group_offloading" in hooks or "layerwise_casting" in hooks


def is_hooked(module: nn.Module) -> bool:
    """Whether the module must be called, and not just have its weights read. Offload hooks replace `forward`."""
    return "forward" in vars(module) or bool(module._forward_pre_hooks or module._forward_hooks)
