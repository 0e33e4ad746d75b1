"""Wan's norms and self-attention on the fused ops. Each reads its weights in its own `forward`, where offload hooks
have fetched them."""

from functools import partial

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor, nn

from mev_kernels.block import residual_norm
from mev_kernels.window import WindowPlan, window_attention
from mev_wan.models.adapters.lora import is_plain_linear
from mev_wan.models.wan.context_parallel import Shard


class ResidualLayerNorm(FP32LayerNorm):
    def forward(self, x: Tensor, update: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """x + update·gate, and its norm."""
        return residual_norm(x, update, gate, self.weight, self.bias, self.eps)


class FusedGELU(GELU):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """In sampling, cuBLAS applies the activation as it writes the product, which spares a pass over it."""
        eager_on_nvidia = hidden_states.is_cuda and not (torch.version.hip or torch.compiler.is_compiling())
        fusible = eager_on_nvidia and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"))
        if not (fusible and is_plain_linear(self.proj) and self.proj.bias.dtype == hidden_states.dtype):
            return super().forward(hidden_states)
        rows = torch._addmm_activation(self.proj.bias, hidden_states.flatten(0, -2), self.proj.weight.T, use_gelu=True)
        return rows.unflatten(0, hidden_states.shape[:-1])


class FusedSelfAttnProcessor(WanAttnProcessor):
    """Attention itself goes through diffusers' dispatcher, so `set_attention_backend` chooses it."""

    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        rotary_emb: tuple[Tensor, Tensor],
        shard: Shard | None = None,
        window: WindowPlan | None = None,
    ) -> Tensor:
        projections = attn.to_q, attn.to_k, attn.to_v
        if attn.fused_projections and all(type(p) is nn.Linear for p in projections):  # the copy has no LoRA
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = (project(hidden_states) for project in projections)
        q, k = attn.norm_q(q, *rotary_emb), attn.norm_k(k, *rotary_emb)
        heads = [x.unflatten(-1, (attn.heads, -1)) for x in (q, k, v)]
        if shard is not None:
            heads = [shard.to_heads(x) for x in heads]
        attend = partial(dispatch_attention_fn, attn_mask=attention_mask, backend=self._attention_backend)
        attended = attend(*heads) if window is None else window_attention(heads[0], heads[1], heads[2], window, attend)
        if shard is not None:
            attended = shard.to_tokens(attended)
        return attn.to_out[0](attended.flatten(2).type_as(q))
