"""A new, untrained event branch for one of a host's blocks."""

from operator import attrgetter
from typing import Any

import torch
from torch import nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.branch import attention_sources, copy_of_attention, is_quantised
from mev_wan.models.hosts.descriptions import Host
from mev_wan.nn import LowRankEventAttention, TemporalCrossAttention


def new_branch(block: Any, host: Host, config: Any, rank: int | None) -> nn.Module | None:
    """Full-rank for None, and none for 0."""
    if not rank:
        return full_rank_branch(block, host, config) if rank is None else None
    query = getattr(block, host.text_attention).to_q
    dtype = torch.float32 if is_quantised(query.weight) else query.weight.dtype
    return LowRankEventAttention(query.out_features, rank, device=query.weight.device, dtype=dtype)


def full_rank_branch(block: Any, host: Host, config: Any) -> TemporalCrossAttention:
    """A copy of the attention that reads the text: the cross-attention, or else the joint one."""
    name = next((name for name in (host.text_attention, "attn1", "attn") if _has(block, name)), host.text_attention)
    found = attention_sources(name)
    if name != host.text_attention and _has(block, f"{name}.add_k_proj"):  # the text has projections of its own
        found |= {"key": f"{name}.add_k_proj", "value": f"{name}.add_v_proj", "key_norm": f"{name}.norm_added_k"}
    sources = {part: path for part, path in found.items() if _has(block, path)} | dict(host.start_from)
    for part in dict.fromkeys(("query", "key", *sources)):
        if part not in sources or not _has(block, sources[part]):
            raise InputError(f"Host.start_from: {type(block).__name__} has no layer {sources.get(part, 'for ' + part)}")
    heads = getattr(getattr(block, name, None), "heads", None) or config.num_attention_heads
    return copy_of_attention(block, sources, heads, config.get("eps", 1e-6))


def _has(block: Any, path: str) -> bool:
    try:
        return attrgetter(path)(block) is not None
    except AttributeError:
        return False
