"""A whole event branch's starting weights, on any host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.nn import TemporalCrossAttention


def attention_sources(attention: str) -> dict[str, str]:
    """For each part of a whole branch, the layer of diffusers' attention module that it starts from."""
    layers = {"query": "to_q", "key": "to_k", "value": "to_v", "out": "to_out.0"}
    norms = {"query_norm": "norm_q", "key_norm": "norm_k"}
    return {part: f"{attention}.{layer}" for part, layer in (layers | norms).items()}


WAN_SOURCES = attention_sources("attn2") | {"norm": "norm2"}


def copy_of_attention(
    block: nn.Module, sources: Mapping[str, str], heads: int, eps: float = 1e-6
) -> TemporalCrossAttention:
    """A whole branch that starts as a copy of one of the block's attentions, which already knows how to read text."""
    layers: dict[str, Any] = {part: block.get_submodule(path) for part, path in sources.items()}
    query, key = (getattr(layers[part], "base_layer", layers[part]) for part in ("query", "key"))
    if is_quantised(like := query.weight):
        raise InputError("a whole event branch is a copy of the model's weights, so add it before quantising them")
    with torch.device(like.device):
        branch = TemporalCrossAttention(query.in_features, heads, key.in_features, eps=eps)
    for layer in branch.children():
        layer.to(like.dtype)  # all but the gate, which stays float32
    for part, source in layers.items():
        for name, weight in branch.get_submodule(part).named_parameters():
            if (given := getattr(source, name, None)) is not None:
                weight.detach().view(-1, *given.shape).copy_(given.detach())  # one head's norm serves every head
            elif name == "bias":
                weight.detach().zero_()
    return branch


def is_quantised(weight: Tensor) -> bool:
    """torchao's weights are tensor subclasses that report a floating dtype. Other libraries store bytes."""
    return (hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "placements")) or weight.element_size() == 1
