"""Attention from video tokens to timed captions, with a reference, a portable path and fused Triton kernels."""

from mev_kernels.backends import BackendUnavailableError
from mev_kernels.event.attention import event_attention
from mev_kernels.event.op import BACKENDS

__all__ = ["BACKENDS", "BackendUnavailableError", "event_attention"]
