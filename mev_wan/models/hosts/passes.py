"""A diffusers model's pass with events. The host's own `forward` runs unchanged, and the events reach each block as an
argument: kept on a module, they would give wrong gradients under checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from types import MethodType
from typing import Any

import torch
from diffusers import FasterCacheConfig
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.bindings import PassEvents, bind_events
from mev_wan.models.hosts.attention import attend_with_captions
from mev_wan.models.hosts.descriptions import Host, frames_a_patch
from mev_wan.models.sharing import StandIn
from mev_wan.nn import EventCondition, TemporalCrossAttention

Forward = Callable[..., Any]
TEXT = "encoder_hidden_states"
NO_BRANCH = "{} has no text cross-attention and no event branch: call add_event_branch or load_event_adapter first"


def accept_events(model: Any, host: Host) -> bool:
    """Let the model take `events` and `frame_times`. Returns False if it already did."""
    if host.add_adapter is not None or _is_ours(getattr(*_own_forward(model))):
        return False
    names = tuple(signature(type(model).forward).parameters)[1:]
    for block in host.all_blocks(model):
        _wrap_forward(block, _run_block, host)
    _wrap_forward(model, _run_model, host, names)
    return True


@contextmanager
def accepting_events(model: Any, host: Host) -> Iterator[None]:
    """As `accept_events`, and afterwards the model is as it was."""
    changed = accept_events(model, host)
    try:
        yield
    finally:
        for module in (model, *host.all_blocks(model)) if changed else ():
            owner, name = _own_forward(module)  # found anew, as pipelines remove and add hooks while they run
            forward = getattr(owner, name).args[0]
            if owner is module and name == "forward" and forward is type(module).forward:
                del module.forward
            else:
                setattr(owner, name, MethodType(forward, module))


def _wrap_forward(module: nn.Module, run: Forward, *settings: Any) -> None:
    owner, name = _own_forward(module)
    if not _is_ours(forward := getattr(owner, name)):
        setattr(owner, name, partial(run, forward.__func__, module, *settings))


def _own_forward(module: nn.Module) -> tuple[Any, str]:
    """Where the module's own `forward` is kept: offload and step caches wrap it, and must stay on the outside."""
    hooks = getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", [])
    places = [(hook, name) for hook in hooks for name in ("original_forward", "forward")]
    for owner, name in (*places, (module, "_old_forward"), (module, "forward")):
        forward = getattr(owner, name, None)
        if _is_ours(forward) or getattr(forward, "__self__", None) is module:
            return owner, name
    raise InputError(f"another library has replaced the forward pass of this {type(module).__name__}")


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, partial) and forward.func in (_run_model, _run_block)


def _run_model(forward: Forward, model: Any, host: Host, names: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    """The host's call, plus `events` and `frame_times`, as keywords or in the `attention_kwargs` of a pipeline."""
    events, frame_times, binding = (kwargs.pop(name, None) for name in ("events", "frame_times", "binding"))
    if kwargs.get("attention_kwargs"):
        others = kwargs["attention_kwargs"] = dict(kwargs["attention_kwargs"])
        events, frame_times = others.pop("events", events), others.pop("frame_times", frame_times)
    if events is None:
        return forward(model, *args, **kwargs)

    arguments = dict(zip(names, args, strict=False)) | kwargs
    events, times = _checked(model, host, arguments, events, frame_times)
    in_text, in_branch = bind_events(model, events, times, binding=binding)
    bound: Any = in_text or in_branch
    if host.has_text_attention(model):  # the host embeds the captions as the last rows of its text
        text, rest = _split_text(arguments[TEXT])
        text = torch.cat([text.expand(len(times), -1, -1), bound.tokens.flatten(1, 2)], 1)
        arguments[TEXT] = (text, *rest) if rest else text
    elif in_branch is None:
        raise InputError(NO_BRANCH.format(type(model).__name__))
    else:
        in_branch = in_branch._replace(tokens=model.get_submodule(host.text_projection)(bound.tokens))
    given = PassEvents(in_text, in_branch)
    blocks = {name: [partial(_call_block, b, given) for b in getattr(model, name)] for name in host.block_lists(model)}
    return forward(StandIn(model, blocks), **arguments)


def _call_block(block: nn.Module, events: PassEvents, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled block is told which sizes follow the timeline, so that a new one compiles nothing."""
    if not torch.compiler.is_compiling():
        for bound in filter(None, events):
            bound.mark_varying_sizes()
        names = tuple(signature(type(block).forward).parameters)[1:]
        if (text := (dict(zip(names, args, strict=False)) | kwargs).get(TEXT)) is not None:
            torch._dynamo.maybe_mark_dynamic(_split_text(text)[0], 1)
    return block(*args, events=events, **kwargs)


def _run_block(forward: Forward, block: Any, host: Host, /, *args: Any, events: Any = None, **kwargs: Any) -> Any:
    """The block's own `forward`, on a stand-in whose text attention also reads the captions in `events`."""
    if events is None:
        return forward(block, *args, **kwargs)
    attention, branch = getattr(block, host.text_attention, None), getattr(block, "event_attn", None)
    full_rank, norm_name = isinstance(branch, TemporalCrossAttention), host.norm_before_text
    seen: dict[str, Tensor] = {}

    def norm(x: Tensor) -> Tensor:
        seen["residual"] = x
        return getattr(block, str(norm_name))(x)

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        arguments = dict(zip(("hidden_states", TEXT, "attention_mask", "rotary_emb"), args, strict=False)) | kwargs
        text, rest = _split_text(arguments[TEXT])
        count, length = (events.in_text or events.in_branch).tokens.shape[1:3]
        text, captions = text.split([text.shape[1] - count * length, count * length], 1)
        arguments[TEXT] = (text.contiguous(), *rest) if rest else text.contiguous()  # or products round differently
        seen["captions"] = captions.unflatten(1, (count, length))
        output = attend_with_captions(attention, arguments, seen["captions"], events, None if full_rank else branch)
        return output + residual(seen["residual"].to(output.dtype) + output) if "residual" in seen else output

    def residual(x: Tensor) -> Tensor:
        return block.event_attn(x, events.in_branch._replace(tokens=seen.get("captions", events.in_branch.tokens)))

    replaced: dict[str, Forward] = {} if attention is None else {host.text_attention: attend}
    if full_rank and norm_name is not None:  # the branch comes right after the text attention
        return forward(StandIn(block, replaced | {norm_name: norm}), *args, **kwargs)
    output = forward(StandIn(block, replaced), *args, **kwargs)
    if not full_rank:
        return output
    return (output[0] + residual(output[0]), *output[1:]) if isinstance(output, tuple) else output + residual(output)


def _split_text(given: Tensor | tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """Cosmos may pair its text with an image's tokens."""
    return (given[0], given[1:]) if isinstance(given, tuple) else (given, ())


def _checked(
    model: Any, host: Host, arguments: dict[str, Any], events: EventCondition, frame_times: Tensor | None
) -> tuple[EventCondition, Tensor]:
    """The events on the text's device and in its dtype, and the time of each frame of tokens."""
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None) is not None:
        raise InputError("diffusers' context parallelism would bind a shard's tokens to the wrong frames")
    if (frames := host.frames_in(arguments)) is None:
        raise InputError("events need num_frames, and tokens in the order of their frames")
    if (mask := arguments.get("encoder_attention_mask")) is not None and mask.ndim != 2:
        raise InputError(f"events need a text mask of shape [B,S], not {list(mask.shape)}")
    text, batch = _split_text(arguments[TEXT])[0], len(arguments["hidden_states"])
    faster_cache = isinstance(getattr(model, "_cache_config", None), FasterCacheConfig)
    if faster_cache and frame_times is not None and len(events.tokens) == 2 * batch:  # it runs the conditional half
        events, frame_times = EventCondition(*(part[batch:] for part in events)), frame_times[batch:]
    if len(events.tokens) != batch:
        raise InputError(f"the batch has {batch} videos, and the events are for {len(events.tokens)}")
    if events.tokens.shape[-1] != text.shape[-1]:
        raise InputError(f"the text is {text.shape[-1]} wide, and the events' tokens are {events.tokens.shape[-1]}")
    if frame_times is None or frame_times.shape != (batch, frames):
        raise InputError(f"events need frame_times of shape {[batch, frames]}: each latent frame's time in seconds")
    patch = frames_a_patch(model)
    return events.to(text.device, text.dtype), frame_times.to(text.device).unflatten(1, (-1, patch)).sum(-1) / patch
