"""Wan's two attentions on the fused ops."""

from functools import partial
from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor, nn

from mev_wan.models.wan.context import BlockContext
from mev_wan.nn.attention import Keys


class FusedSelfAttnProcessor(WanAttnProcessor):
    """Attention itself goes through diffusers' dispatcher, so `set_attention_backend` chooses it."""

    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        rotary_emb: tuple[Tensor, Tensor] | None,
        context: BlockContext | None = None,
    ) -> Tensor:
        linears, shard, kind = (context.linears, context.shard, context.self_attention) if context else ({}, None, None)
        projections = [linears.get(f"attn1.{name}", getattr(attn, name)) for name in ("to_q", "to_k", "to_v")]
        if attn.fused_projections and all(type(p) is nn.Linear for p in projections):  # the fused copy has no LoRA
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = (project(hidden_states) for project in projections)
        q, k = attn.norm_q(q, *rotary_emb or ()), attn.norm_k(k, *rotary_emb or ())
        q, k, v = (x.unflatten(-1, (attn.heads, -1)) for x in (q, k, v))
        if shard is not None:
            q, k, v = (shard.to_heads(x) for x in (q, k, v))
        dense = partial(dispatch_attention_fn, attn_mask=attention_mask, backend=self._attention_backend)
        attended = dense(q, k, v) if kind is None else kind.attend(q, k, v, dense)
        if shard is not None:
            attended = shard.to_tokens(attended)
        return linears.get("attn1.to_out.0", attn.to_out[0])(attended.flatten(2).type_as(q))


class TextAttention(WanAttention):
    """Wan's cross-attention. Given a `BlockContext`, it attends to that context's `TimedText`."""

    def forward(self, hidden_states: Tensor, *args: Any, context: Any = None, branch: Any = None, **more: Any) -> Any:
        """`branch` takes the queries and the attention's result, and adds the low-rank event branch's to that."""
        if context is None:
            return super().forward(hidden_states, *args, **more)
        q = self._heads(self.norm_q(context.linears.get("attn2.to_q", self.to_q)(hidden_states)))
        attended = context.text.attend(q, context.text_keys, **context.place)
        if branch is not None:
            attended = branch(q, attended)
        if context.image is not None:
            k, v = self.norm_added_k(self.add_k_proj(context.image)), self.add_v_proj(context.image)
            attended = attended + dispatch_attention_fn(q, self._heads(k), self._heads(v))
        return context.linears.get("attn2.to_out.0", self.to_out[0])(attended.flatten(2))

    def project(self, tokens: Tensor) -> Keys:
        """The keys and values [B,R,H,d] of embedded text [B,R,D]."""
        return Keys(self._heads(self.norm_k(self.to_k(tokens))), self._heads(self.to_v(tokens)))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))
