"""The event branch after each block of a stock model. The host's own `forward` runs unchanged, and the events reach
each block as an argument: kept on a module, they would give wrong gradients under checkpointing."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from diffusers import FasterCacheConfig
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.branch import copy_of_attention
from mev_wan.models.hosts.descriptions import Host, frames_a_patch
from mev_wan.models.offload import is_offloaded
from mev_wan.nn import BoundEvents, EventCondition, ReRoPE

Forward = Callable[..., Any]


def attach_branch(model: Any, host: Host, rerope: ReRoPE | None) -> None:
    """Give each block a new, untrained branch in the place of any that it has. With no `rerope` it gets none."""
    blocks = getattr(model, host.blocks)
    cached = any(getattr(getattr(module, "_diffusers_hook", None), "hooks", None) for module in (model, *blocks))
    if cached or is_offloaded(model):
        raise InputError("add the event branch before enabling offload, layerwise casting or a step cache")
    branches = [
        rerope and copy_of_attention(block, host.start_from, model.config.num_attention_heads) for block in blocks
    ]
    for block, branch in zip(blocks, branches, strict=True):
        block.event_attn = branch
        _set_forward(block, partial(_run_block, type(block).forward, block))
    model.rerope = rerope
    forward = type(model).forward
    _set_forward(model, partial(_run_model, forward, model, host, tuple(signature(forward).parameters)[1:]))


def _set_forward(module: nn.Module, forward: Forward) -> None:
    """Beneath accelerate's hook, if there is one, which first brings the weights to their device."""
    setattr(module, "_old_forward" if hasattr(module, "_hf_hook") else "forward", forward)


def _run_block(forward: Forward, block: Any, *args: Any, events: BoundEvents | None = None, **kwargs: Any) -> Any:
    output = forward(block, *args, **kwargs)
    if events is None:
        return output
    if isinstance(output, tuple):
        return output[0] + block.event_attn(output[0], events), *output[1:]
    return output + block.event_attn(output, events)


def _run_model(forward: Forward, model: Any, host: Host, names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    """Stock's call, plus `events` and `frame_times`: as keywords, or in `attention_kwargs`, which pipelines hand on."""
    events, frame_times = kwargs.pop("events", None), kwargs.pop("frame_times", None)
    if kwargs.get("attention_kwargs"):
        others = kwargs["attention_kwargs"] = dict(kwargs["attention_kwargs"])
        events, frame_times = others.pop("events", events), others.pop("frame_times", frame_times)
    if events is None:
        return forward(model, *args, **kwargs)
    bound = _bind(model, host, dict(zip(names, args, strict=False)) | kwargs, events, frame_times)
    blocks = [partial(block, events=bound) for block in getattr(model, host.blocks)]
    return forward(_OnePass(model, host.blocks, blocks), *args, **kwargs)


class _OnePass:
    """The model as one pass sees it: the same, but for blocks that already hold that pass's events."""

    def __init__(self, model: nn.Module, name: str, blocks: list[Any]) -> None:
        self._model = model
        setattr(self, name, blocks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _bind(
    model: Any, host: Host, arguments: dict[str, Any], events: EventCondition, frame_times: Tensor | None
) -> BoundEvents:
    if model.rerope is None:
        raise InputError("events need an event branch, and the flat preset has none")
    if getattr(model._parallel_config, "context_parallel_config", None) is not None:
        raise InputError("diffusers' context parallelism would bind a shard's tokens to the wrong frames")
    if (frames := host.latent_frames(arguments)) is None:
        raise InputError("events need num_frames, and tokens in the order of their frames")
    text, batch = arguments["encoder_hidden_states"], len(arguments["hidden_states"])
    faster_cache = isinstance(getattr(model, "_cache_config", None), FasterCacheConfig)
    if faster_cache and frame_times is not None and len(events.tokens) == 2 * batch:  # it runs the conditional half
        events, frame_times = EventCondition(*(part[batch:] for part in events)), frame_times[batch:]
    if len(events.tokens) != batch:
        raise InputError(f"the batch has {batch} videos, and the events are for {len(events.tokens)}")
    if frame_times is None or frame_times.shape != (batch, frames):
        raise InputError(f"events need frame_times of shape {[batch, frames]}: each latent frame's time in seconds")

    patch = frames_a_patch(model)
    patch_times = frame_times.to(text.device).unflatten(1, (-1, patch)).sum(-1) / patch
    bound = model.rerope.bind(events.to(text.device, text.dtype), patch_times)
    bound = bound._replace(tokens=model.get_submodule(host.text_projection)(bound.tokens))
    if not torch.compiler.is_compiling():
        bound.mark_varying_sizes()
    return bound
