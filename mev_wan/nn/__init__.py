"""Layers that bind captions to frames, for any video model. They need torch alone."""

from mev_wan.nn.attention import LowRankEventAttention, TemporalCrossAttention
from mev_wan.nn.bindings import register_binding
from mev_wan.nn.condition import BoundEvents, EventCondition
from mev_wan.nn.rerope import ReRoPE
from mev_wan.nn.text_attention import TimedText

__all__ = ["BoundEvents", "EventCondition", "LowRankEventAttention", "ReRoPE", "TemporalCrossAttention", "TimedText"]
__all__ += ["register_binding"]
