"""Binding once for all the layers that are given the same condition. A binding is about a hundred small ops."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from mev_wan.nn.condition import BoundEvents, EventCondition
from mev_wan.nn.rerope import ReRoPE


class _Kept(NamedTuple):
    values: Tensor  # a copy of the spans, frame times and token mask that were bound
    timing: tuple[Tensor, ...]  # `BoundEvents` without the tokens, which may carry a gradient


_kept = WeakIdKeyDictionary()  # by a condition's `spans`, and freed with them


def bind_shared(rerope: ReRoPE, events: EventCondition, frame_times: Tensor) -> BoundEvents:
    """`rerope.bind(events, frame_times)`, reusing the last result for this condition while it still holds.

    The inputs are compared by value, because a write through NumPy, `.data` or a collective leaves no other trace.
    """
    inputs = events.spans, frame_times, events.token_mask
    if not _can_share(rerope, inputs):
        return rerope.bind(events, frame_times)
    settings = type(rerope), *(getattr(rerope, name) for name in rerope.settings)
    # Autograd cannot save a tensor that was made in inference mode.
    key = settings, torch.is_inference_mode_enabled(), *((x.shape, x.dtype) for x in inputs)
    values = torch.cat([x.flatten() for x in inputs])
    results = _kept.setdefault(events.spans, {})
    kept = results.get(key)
    if kept is not None and torch.equal(kept.values, values):
        # The tokens are packed just as `bind` packs them, since checkpointing needs the same graph in both passes.
        return BoundEvents(events.at_least_two().packed()[0], *kept.timing)
    bound = rerope.bind(events, frame_times)
    results[key] = _Kept(values, bound[1:])
    return bound


def _can_share(rerope: ReRoPE, inputs: tuple[Tensor, ...]) -> bool:
    # A compiler, a tracer, a CUDA graph and a checkpoint policy all need the same ops in every pass.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode():
        return False
    if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    known = "settings" in vars(type(rerope))  # a subclass of the user's may depend on anything
    return known and all(type(x) is Tensor and not (x.requires_grad or x.is_meta) for x in inputs)
