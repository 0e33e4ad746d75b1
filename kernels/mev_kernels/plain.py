"""The plain attentions that run on folded keys: torch's SDPA and xformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mev_kernels.problem import Gradients

_ALIGNMENT = 8  # fused GPU attention wants head sizes and mask strides in multiples of this


def _swap(*tensors: Tensor) -> list[Tensor]:
    """Between [G,P,H,...] and SDPA's [G,H,P,...], with the unit last stride that its kernels take for granted."""
    return [(x if x.stride(-1) == 1 else x.contiguous()).transpose(1, 2) for x in tensors]


class CpuAttention:
    """SDPA's own CPU kernel, called directly because that yields the log-sum-exp and spares a second forward pass."""

    takes_bias_by_query: ClassVar[bool] = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*_swap(q, k, v), attn_mask=bias[:, None])
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        widened = (x.to(lse.dtype) for x in (grad, q, k, v, out, lse))  # its half-precision form is far slower
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_swap(*widened), 0.0, False, attn_mask=bias[:, None]
        )
        dq, dk, dv = (x.to(q.dtype) for x in _swap(*grads))
        return dq, dk, dv


@dataclass(frozen=True)
class MaskedAttention:
    """A public attention function, which takes its mask in q's dtype and keeps its log-sum-exp to itself."""

    takes_bias_by_query: ClassVar[bool] = False
    function: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]  # q, k, v, mask [G,H,P,K], scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self._attend(q, k, v, bias), bias.new_zeros(q.shape[:3])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        # An op's body runs below autograd, which enable_grad alone does not undo.
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            dq, dk, dv = torch.autograd.grad(self._attend(q, k, v, bias), (q, k, v), grad)
        return dq, dk, dv

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        (_, queries, heads, head_dim), keys = q.shape, k.shape[1]
        scale = head_dim**-0.5
        bias = bias[:, 0] - bias.amax(2)  # keeps the keys that matter within float16's range
        mask = bias.to(q.dtype)
        if mask.dtype != bias.dtype:
            # What rounding took from the bias rides in one more channel, in which every query is 1.
            lost = ((bias - mask) / scale).masked_fill(mask == -torch.inf, 0).to(q.dtype)
            extra = _ALIGNMENT - head_dim % _ALIGNMENT
            q, k, v = F.pad(q, (0, extra), value=1.0), F.pad(k, (0, extra)), F.pad(v, (0, extra))
            k[..., head_dim] = lost[..., None]
        mask = F.pad(mask, (0, -keys % _ALIGNMENT))[:, None, None, :keys].expand(-1, heads, queries, -1)
        if q.data_ptr() % 16:  # torch's fused attention would fault on it. The folded keys are always new tensors.
            q = q.clone()
        with torch.autocast(q.device.type, enabled=False):
            return self.function(q, k, v, mask, scale)[..., :head_dim]


def torch_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    q, k, v = _swap(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale).transpose(1, 2)


def xformers_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q, k, v, attn_bias=mask, scale=scale)
