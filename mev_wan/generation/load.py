"""Loading a model the way the commands run it: on the best device, in the precision that suits it."""

import logging
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from mev_wan.errors import InputError, first_line, located
from mev_wan.generation import memory
from mev_wan.generation.options import Runtime, Setup
from mev_wan.generation.plan import VideoJob
from mev_wan.models.adapters.settings import WEIGHTS, find_adapter
from mev_wan.models.folder import EXPERTS, ModelFolder
from mev_wan.models.offload import place_pipeline
from mev_wan.models.wan.float8 import check_float8
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.runtime import pick_device, working_dtype

# By offload, the parts that stay on the card. They go there a tensor at a time, with no converted copy in RAM.
RESIDENT = {"none": ("text_encoder", *EXPERTS), "text": EXPERTS}

logger = logging.getLogger(__name__)


def load_pipeline(model: ModelFolder, device: str | None = None, **components: Any) -> MEVWanPipeline:
    """In the device's usual precision, with no offload."""
    target = pick_device(device)
    return _load(model, working_dtype(target), target, "none", **components).to(target)


def load_setup(setup: Setup, runtime: Runtime, largest: VideoJob | None = None) -> MEVWanPipeline:
    """The pipeline for a setup that a `Planner` has checked, with room for the largest job. Offload comes last, as
    its hooks need."""
    model, device = setup.model_folder(), pick_device(runtime.device)
    dtype = working_dtype(device) if setup.dtype is None else getattr(torch, setup.dtype)
    if setup.quantise:
        check_float8(device, dtype)
    settings = model.info.sampling if largest is None else largest.request.denoised
    adapter = None if setup.adapter in (None, "none") else str(setup.adapter)
    model.fetch()
    offload: str = runtime.offload or "none"
    if runtime.offload is None and device.type == "cuda":
        files = [Path(lora.path) for lora in setup.loras] + ([find_adapter(adapter)[0] / WEIGHTS] if adapter else [])
        extra = sum(path.stat().st_size for path in files)
        extra += memory.weight_bytes(model, "transformer", dtype) // 2 if setup.quantise else 0  # the float8 copy
        offload = memory.choose_offload(model, settings, dtype, memory.free_on_gpu(device), extra)
    if largest is not None and runtime.memory_check:
        with located(largest.place):
            memory.check_memory(model, settings, dtype, device, RESIDENT.get(offload, ()))
    if offload != (runtime.offload or "none"):
        logger.warning('Using `offload="%s"`, to fit in the free memory of %s', offload, device)
    if setup.quantise and offload in ("group", "sequential"):
        raise InputError(f'`quantise="fp8"` keeps all the blocks on the card, and `offload="{offload}"` does not')

    pipe = _load(model, dtype, device, offload)
    if adapter is not None:
        pipe.load_event_adapter(adapter, setup.allow_other_base)
    for low_noise, expert in ((False, pipe.transformer), (True, pipe.transformer_2)):
        if own := {f"style{n}": lora for n, lora in enumerate(setup.loras, 1) if lora.low_noise == low_noise}:
            for name, lora in own.items():
                pipe.load_lora_weights(Path(lora.path), name, load_into_transformer_2=low_noise)
            expert.set_adapters(list(own), [lora.scale for lora in own.values()])
    group = _context_group(device) if runtime.context_parallel else None
    for transformer in pipe.experts:
        if group is not None:
            transformer.enable_context_parallel(group)
        accelerate(transformer, runtime.compile, runtime.attention_backend, device)
    place_pipeline(pipe, offload, device)
    return pipe


def _context_group(device: torch.device) -> Any:
    """The ranks have met over gloo, and their GPUs exchange tokens over NCCL."""
    if device.type != "cuda":
        return torch.distributed.group.WORLD
    torch.cuda.set_device(device)
    return torch.distributed.new_group(backend="nccl", timeout=timedelta(hours=1))  # one rank decodes meanwhile


def _load(
    model: ModelFolder, dtype: torch.dtype, device: torch.device, offload: str, **components: Any
) -> MEVWanPipeline:
    """The VAE is always float32, as Wan asks, and UMT5 overflows in float16."""
    text = torch.bfloat16 if dtype == torch.float16 else dtype
    dtypes = {"default": dtype, "vae": torch.float32, "image_encoder": torch.float32, "text_encoder": text}
    return MEVWanPipeline.from_pretrained(
        model, dict.fromkeys(RESIDENT.get(offload, ()), device), dtype=dtypes, **components
    )


def accelerate(
    transformer: MEVWanTransformer3DModel, compile: bool, attention_backend: str | None, device: torch.device
) -> None:
    """Set self-attention's back end, if one is named, and compile the transformer's repeated block, if asked."""
    if attention_backend is not None:
        try:
            transformer.set_attention_backend(attention_backend)
            shape, like = (1, 64, 2, transformer.config.attention_head_dim), transformer.patch_embedding.weight
            q = torch.zeros(shape, dtype=like.dtype, device=device)
            dispatch_attention_fn(q, q, q, backend=attention_backend)  # naming one does not show that it runs here
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"attention back end {attention_backend}: {first_line(error)}") from None
    if compile:
        transformer.compile_repeated_blocks(fullgraph=True)
