"""Event attention and block-sparse self-attention, each with a reference, a portable path and Triton kernels."""

from mev_kernels.backends import BackendUnavailableError
from mev_kernels.event.attention import event_attention
from mev_kernels.event.op import BACKENDS
from mev_kernels.sparse.attention import block_sparse_attention, sla_attention, vsa_attention

__all__ = [
    "BACKENDS",
    "BackendUnavailableError",
    "block_sparse_attention",
    "event_attention",
    "sla_attention",
    "vsa_attention",
]
