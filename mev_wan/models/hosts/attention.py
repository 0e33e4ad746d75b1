"""Captions in a host's text attention. Its processor runs as it is, and only the attention call is replaced."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from mev_wan.errors import InputError
from mev_wan.models.adapters.bindings import PassEvents
from mev_wan.models.sharing import StandIn
from mev_wan.nn import TimedText
from mev_wan.nn.attention import Keys


def attend_with_captions(attention: Any, arguments: Any, captions: Tensor, events: PassEvents, branch: Any) -> Tensor:
    """`attention(**arguments)`, where the embedded `captions` [B,E,S,C] join the text under their events' bias.

    `branch` is the block's low-rank event branch, or None.
    """
    if (in_text := events.in_text) is None:
        return attention(**arguments)
    keys = _project(attention, captions)

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **options: Any) -> Tensor:
        """In the place of torch's attention: [B,H,N,d], with a mask that hides entire text tokens."""
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        if (scale := options.get("scale")) is not None:
            q = q * (scale * q.shape[-1] ** 0.5)
        kept = None
        if attn_mask is not None:
            mask = attn_mask.expand(len(k), q.shape[2], -1, k.shape[1])[:, 0, 0].float()
            kept = mask == mask.amax(-1, keepdim=True)
        # The host has projected the text already, so here a token is its key and its value, side by side.
        projected = in_text._replace(tokens=torch.cat(keys, -1).flatten(3).to(k.dtype))
        text = TimedText.of(torch.cat([k, v], -1).flatten(2), projected, kept, trim=False)
        attended = text.attend(q, text.keys(*torch.unflatten(text.tokens, 2, (k.shape[2], -1)).chunk(2, -1)))
        if branch is not None:
            attended = branch(q, attended, branch.project(*keys), events.in_branch)
        return attended.transpose(1, 2)

    processor = attention.processor
    if getattr(processor, "_attention_backend", None) is not None:  # the others never call torch's attention
        processor = copy.copy(processor)
        processor._attention_backend = AttentionBackendName.NATIVE
    # A replacement for each attention call. Wan's image models first attend to their image, which torch handles.
    pending: list[Callable[..., Tensor]] = [attend]
    if getattr(attention, "add_k_proj", None) is not None:
        pending.insert(0, scaled_dot_product_attention)
    with _ReplacedAttention(pending):
        output = type(attention).forward(StandIn(attention, {"processor": processor}), **arguments)
    if pending:
        raise InputError(
            f"events need a text attention that calls torch's own, and {type(processor).__name__} did not: "
            'use the original processor, and set_attention_backend("native")'
        )
    return output


class _ReplacedAttention(TorchFunctionMode):
    """Within this, on this thread alone, each call of torch's attention uses up one of `pending` in its place."""

    def __init__(self, pending: list[Callable[..., Tensor]]) -> None:
        super().__init__()
        self.pending = pending

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention and self.pending:
            func = self.pending.pop(0)
        elif func is Tensor.unflatten:  # the compiler cannot trace the method from here
            func = torch.unflatten
        return func(*args, **kwargs or {})


def _project(attention: Any, captions: Tensor) -> Keys:
    """By the host's own layers. They could not go through its processor: Wan's takes the last 512 rows as the text."""
    rows, shape = captions.flatten(1, 2), (*captions.shape[:3], attention.heads, -1)
    k = attention.to_k(rows)
    if (norm := getattr(attention, "norm_k", None)) is not None:
        (size,) = getattr(norm, "normalized_shape", None) or norm.dim  # one head's, or all the heads' together
        k = norm(k.unflatten(-1, (-1, size)))
    return Keys(k.reshape(shape), attention.to_v(rows).reshape(shape))
