"""The binding of a layer that is given an `EventCondition`. `ReRoPE.bind` is about a hundred small ops.

On a GPU one kernel takes their place, and nothing is kept. On a CPU, where a comparison waits for nothing, layers share
the last result while it still holds.
"""

from collections.abc import Callable
from numbers import Number

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mev_kernels.backends import load, ops_are_watched, wants_grad
from mev_kernels.first_use import use_triton
from mev_wan.nn.baselines import HardMask, PlainRoPE, PromptRelay
from mev_wan.nn.condition import BoundEvents, EventCondition
from mev_wan.nn.rerope import FALL_OFF, PLATEAU, REACH, ReRoPE

MAX_KERNEL_SIZE = 1024  # frames, events, or tokens in a caption

_kept = WeakIdKeyDictionary()  # by a condition's `spans`, and freed with them


def bind_for_layer(rerope: ReRoPE, events: EventCondition, frame_times: Tensor) -> BoundEvents:
    """`rerope.bind(events, frame_times)`, by the fastest way that gives the same result."""
    if not _depends_on_values_alone(rerope, events, frame_times):
        return rerope.bind(events, frame_times)
    suits = type(rerope) is ReRoPE and _suits_kernel(events, frame_times)
    if suits and use_triton("the binding", "auto", events.tokens, _probe, events.spans.dtype, frame_times.dtype):
        if not wants_grad(events.tokens):
            return _bind_in_kernel(rerope, events, frame_times)
        bound = _bind_in_kernel(rerope, events._replace(tokens=events.tokens.detach()), frame_times)
        return bound._replace(tokens=events.packed()[0])
    if frame_times.is_cpu and not ops_are_watched():  # a checkpoint policy needs the same ops in each pass
        return _bind_shared(rerope, events, frame_times)
    return rerope.bind(events, frame_times)


def _depends_on_values_alone(rerope: ReRoPE, events: EventCondition, frame_times: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or rerope._forward_hooks or rerope._forward_pre_hooks:
        return False
    if type(rerope) not in (ReRoPE, HardMask, PlainRoPE, PromptRelay):  # a user's subclass may depend on anything
        return False
    if any(isinstance(x, Tensor) for x in (*vars(rerope).values(), *rerope.parameters(), *rerope.buffers())):
        return False
    return all(type(x) is Tensor and not x.requires_grad for x in (events.token_mask, events.spans, frame_times))


def _suits_kernel(events: EventCondition, frame_times: Tensor) -> bool:
    """Anything malformed is left to `bind`, which names the fault."""
    tokens, mask, spans = events
    if not (tokens.ndim == 4 and mask.shape == tokens.shape[:3] and frame_times.shape[:-1] == mask.shape[:1]):
        return False
    sizes, span_shapes = (*mask.shape[1:], frame_times.shape[1]), ((*mask.shape[:2], 2), (*mask.shape[:2], 3))
    fits = spans.shape in span_shapes and 0 < min(sizes) <= max(sizes) <= MAX_KERNEL_SIZE
    return fits and mask.dtype == torch.bool and tokens.device == mask.device == spans.device == frame_times.device


def _bind_in_kernel(rerope: ReRoPE, events: EventCondition, frame_times: Tensor) -> BoundEvents:
    settings = float(rerope.event_length), bool(rerope.window), (PLATEAU, FALL_OFF, REACH)
    return BoundEvents(*load("mev_kernels.event.binding").bind(*events, frame_times, *settings))


def _probe(randn: Callable[..., Tensor], fused: bool, span_dtype: torch.dtype, time_dtype: torch.dtype) -> list[Tensor]:
    """An overlap, a gap, an event between two frames, and holes in the captions."""
    tokens, mask = randn(1, 3, 5, 8), randn(1, 3, 5) > -0.5
    spans = torch.tensor([[[0, 5, 1], [4, 7, 2], [14, 15, 1]]], dtype=span_dtype, device=tokens.device)
    times = torch.arange(0, 24, 4, dtype=time_dtype, device=tokens.device)[None]
    bound = (_bind_in_kernel if fused else ReRoPE.bind)(ReRoPE(), EventCondition(tokens, mask, spans), times)
    return list(bound._replace(bias=bound.bias.exp()))


def _bind_shared(rerope: ReRoPE, events: EventCondition, frame_times: Tensor) -> BoundEvents:
    """The inputs are compared by their bytes, because a write through NumPy or `.data` leaves no other trace."""
    inputs = events.spans, frame_times, events.token_mask
    settings = type(rerope), *(x for x in vars(rerope).values() if isinstance(x, Number))
    # Autograd cannot save a tensor that was made in inference mode.
    key = settings, torch.is_inference_mode_enabled(), *((x.shape, x.dtype) for x in inputs)
    values, results = torch.cat([x.flatten() for x in inputs]).view(torch.uint8), _kept.setdefault(events.spans, {})
    if key in results and torch.equal((kept := results[key])[0], values):
        # The tokens are packed just as `bind` packs them, since checkpointing needs the same graph in both passes.
        return BoundEvents(events.at_least_two().packed()[0], *kept[1:])
    bound = rerope.bind(events, frame_times)
    results[key] = values, *bound[1:]  # not the tokens, which may carry a gradient
    return bound
