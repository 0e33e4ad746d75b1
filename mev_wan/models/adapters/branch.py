"""A new, untrained event branch for a block of any host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.nn import LowRankEventAttention, TemporalCrossAttention

# For each part of a full-rank branch, the layer of diffusers' attention module that it starts from.
_SOURCES = {"query": "to_q", "key": "to_k", "value": "to_v", "out": "to_out.0"}
_SOURCES |= {"query_norm": "norm_q", "key_norm": "norm_k"}
_JOINT_SOURCES = {"key": "add_k_proj", "value": "add_v_proj", "key_norm": "norm_added_k"}  # the text's own layers


def new_branch(block: Any, rank: int | None, config: Any, text_attention: str, start_from: Mapping[str, str]) -> Any:
    """Low-rank, full-rank for None, or none for 0. The last two arguments are as in `Host`."""
    if rank is None:
        return _copy_of_attention(block, config, text_attention, start_from)
    if rank == 0:
        return None
    attention = getattr(block, text_attention)
    dtype = next((weight.dtype for weight in attention.parameters() if not is_quantised(weight)), torch.float32)
    return LowRankEventAttention(attention.to_q.out_features, rank, device=attention.to_q.weight.device, dtype=dtype)


def _copy_of_attention(block: Any, config: Any, text_attention: str, start_from: Mapping[str, str]) -> nn.Module:
    """It starts from the attention that already knows how to read text: the cross-attention, or else the joint one."""
    layers = dict(block.named_modules(remove_duplicate=False))
    name = next((name for name in (text_attention, "attn1", "attn") if name in layers), text_attention)
    usual = _SOURCES | (_JOINT_SOURCES if name != text_attention and f"{name}.add_k_proj" in layers else {})
    sources = {part: path for part, layer in usual.items() if (path := f"{name}.{layer}") in layers} | dict(start_from)
    for part in ("query", "key", *sources):
        if sources.get(part) not in layers:
            raise InputError(f"Host.start_from: {type(block).__name__} has no layer {sources.get(part, 'for ' + part)}")
    query, key = layers[sources["query"]], layers[sources["key"]]
    if is_quantised(like := query.weight):
        raise InputError("a full-rank event branch is a copy of the model's weights, so add it before quantising them")
    heads = getattr(layers.get(name), "heads", None) or config.num_attention_heads
    with torch.device(like.device):
        branch = TemporalCrossAttention(query.in_features, heads, key.in_features, eps=config.get("eps", 1e-6))
    for layer in branch.children():
        layer.to(like.dtype)  # all but the gate, which stays float32
    for part, path in sources.items():
        for kind, weight in branch.get_submodule(part).named_parameters():
            if (given := getattr(layers[path], kind, None)) is not None:
                weight.detach().view(-1, *given.shape).copy_(given.detach())  # one head's norm serves every head
            elif kind == "bias":
                weight.detach().zero_()
    return branch


def is_quantised(weight: Tensor) -> bool:
    """torchao's weights are tensor subclasses that report a floating dtype. Other libraries store bytes."""
    return (hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "placements")) or weight.element_size() == 1
