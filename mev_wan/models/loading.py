"""Loading a model the way the commands run it: on the best device, in the precision that suits it."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from mev_wan.errors import InputError
from mev_wan.models.devices import pick_device, working_dtype
from mev_wan.models.folder import ModelFolder
from mev_wan.models.offload import enable_offload
from mev_wan.models.setup import Runtime, Setup
from mev_wan.models.style_loras import load_style_loras
from mev_wan.models.wan_pipeline import MEVWanPipeline
from mev_wan.models.wan_transformer import MEVWanTransformer3DModel


def load_pipeline(model: ModelFolder, device: str | None = None, **components: Any) -> MEVWanPipeline:
    """bfloat16 on a GPU and float32 on the CPU. The VAE is float32 on both, as Wan asks."""
    target = pick_device(device)
    return _load_for(model, target, **components).to(target)


def load_setup(setup: Setup, runtime: Runtime) -> MEVWanPipeline:
    """The pipeline for a setup that a `Planner` has checked. Offload comes last, as its hooks need."""
    device = pick_device(runtime.device)
    pipe = _load_for(ModelFolder.find(setup.model), device)
    pipe.flat |= setup.flat
    if setup.adapter is not None and setup.adapter != "none":
        pipe.load_event_adapter(setup.adapter, setup.allow_other_base)
    load_style_loras(pipe, setup.loras)
    if setup.vae_tiling:
        pipe.vae.enable_tiling()
    for transformer in filter(None, (pipe.transformer, pipe.transformer_2)):
        accelerate(transformer, runtime.compile, runtime.attention_backend, device)
    if runtime.offload is None:
        return pipe.to(device)
    enable_offload(pipe, runtime.offload, device)
    return pipe


def _load_for(model: ModelFolder, device: torch.device, **components: Any) -> MEVWanPipeline:
    dtype = {"default": working_dtype(device), "vae": torch.float32}
    return MEVWanPipeline.from_pretrained(model.name, dtype=dtype, **components)


def accelerate(
    transformer: MEVWanTransformer3DModel, compile: bool, attention_backend: str | None, device: torch.device
) -> None:
    """Name self-attention's back end, where torch's own choice is not wanted, and compile one block for all."""
    if attention_backend is not None:
        try:
            transformer.set_attention_backend(attention_backend)
            shape, like = (1, 64, 2, transformer.config.attention_head_dim), transformer.patch_embedding.weight
            q = torch.zeros(shape, dtype=like.dtype, device=device)
            dispatch_attention_fn(q, q, q, backend=attention_backend)  # naming one does not show that it runs here
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"attention back end {attention_backend}: {str(error).splitlines()[0]}") from None
    if compile:
        # Training, validation and each guidance pass take a graph, and again when a second bucket's shape comes.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        transformer.compile_repeated_blocks(fullgraph=True)
