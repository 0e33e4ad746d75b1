"""Wan's block, with the event branch between its text attention and its feed-forward layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mev_kernels import event_attention
from mev_kernels.block import gated_residual, modulated_norm, residual_norm
from mev_wan.models.wan.context import BlockContext, TextGroups
from mev_wan.models.wan.layers import FusedGELU, FusedSelfAttnProcessor, ResidualLayerNorm
from mev_wan.nn import TemporalCrossAttention
from mev_wan.nn.attention import Keys
from mev_wan.nn.norm import RotaryRMSNorm


class MEVWanBlock(WanTransformerBlock):
    event_attn: TemporalCrossAttention | None
    # diffusers sets these two. The block checkpoints itself, so that a compiled block holds its own checkpoint.
    gradient_checkpointing = False
    _gradient_checkpointing_func: Callable[..., tuple[Tensor, Tensor, Tensor]]
    _compiled: Callable[..., Tensor] | None = None

    @classmethod
    def adopt(cls, block: WanTransformerBlock) -> None:
        """Turn a stock block into one of ours in place, so that diffusers alone says how a block is built."""
        block.__class__ = cls
        block.event_attn = None
        block.attn1.set_processor(FusedSelfAttnProcessor())
        block.ffn.net[0].__class__ = FusedGELU
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            norm.__class__ = RotaryRMSNorm
        if isinstance(block.norm2, nn.LayerNorm):
            block.norm2.__class__ = ResidualLayerNorm

    def new_event_branch(self) -> TemporalCrossAttention:
        """Start the branch as a copy of the text attention, which already knows how to read a caption."""
        text, like = self.attn2, self.attn2.norm_q.weight
        with torch.device(like.device):
            branch = TemporalCrossAttention(text.inner_dim, text.heads, eps=text.norm_q.eps)
        sources: dict[nn.Module, Any] = {
            branch.norm: self.norm2,
            branch.query: text.to_q,
            branch.key: text.to_k,
            branch.value: text.to_v,
            branch.query_norm: text.norm_q,
            branch.key_norm: text.norm_k,
            branch.out: text.to_out[0],
        }
        for part, source in sources.items():
            part.to(like.dtype)  # all but the gate, which stays float32
            for name, weight in getattr(source, "base_layer", source).named_parameters():
                if name in ("weight", "bias"):  # without any LoRA
                    part.get_parameter(name).detach().copy_(weight.detach())
        return branch

    def project(self, context: BlockContext) -> BlockContext:
        """Add this block's keys and values, which do not depend on the step."""
        text, events, branch = context.text, context.events, self.event_attn
        return context._replace(
            text_keys=self._text_keys(text) if isinstance(text, TextGroups) else None,
            event_keys=None if events is None or branch is None else branch.project(events.tokens),
        )

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Beneath the hooks of diffusers' step caches and group offload, which the compiler refuses to trace."""
        self._compiled = torch.compile(MEVWanBlock._checkpointed, *args, **kwargs)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: BlockContext,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        run = self._compiled or MEVWanBlock._checkpointed
        return run(self, hidden_states, encoder_hidden_states, temb, rotary_emb)

    def _checkpointed(self, *arguments: Any) -> Tensor:
        # With the last sum outside the checkpoint, recomputation stops before the product that it would add.
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return gated_residual(*self._gradient_checkpointing_func(self._run, *arguments))
        return gated_residual(*self._run(*arguments))

    def _run(
        self, x: Tensor, context: BlockContext, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The stream, the feed-forward layer's update and its gate. temb is [B, 1 or N, 6, D]."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + temb.float()).unbind(2)

        text, events, text_keys, event_keys, shard, window = context
        # Another processor, such as stock's, is given only what it knows unless more was asked for.
        extras = {name: value for name, value in (("shard", shard), ("window", window)) if value is not None}
        place: dict[str, Any] = (
            {} if shard is None else {"tokens_per_frame": shard.tokens_per_frame, "token_offset": shard.offset}
        )

        update = self.attn1(modulated_norm(x, 1 + scale, shift, self.norm1.eps), None, None, rotary_emb, **extras)
        if isinstance(self.norm2, ResidualLayerNorm):
            x, normed = self.norm2(x, update, gate)
        else:
            x = normed = gated_residual(x, update, gate)

        if isinstance(text, TextGroups):
            update = self._attend_to_text(normed, text, text_keys or self._text_keys(text), place)
        else:
            update = self.attn2(normed, text, None, None)
        if events is not None and self.event_attn is not None:
            x = x + update
            update = self.event_attn(x, events, keys=event_keys, **place)

        x, normed = residual_norm(x, update, None, 1 + ffn_scale, ffn_shift, self.norm3.eps)
        return x, self.ffn(normed), ffn_gate.contiguous()  # a view would keep all six

    def _attend_to_text(self, x: Tensor, text: TextGroups, keys: Keys, place: dict[str, Any]) -> Tensor:
        attn = self.attn2
        q = attn.norm_q(attn.to_q(x)).unflatten(-1, (attn.heads, -1))
        place = place if text.bias.shape[1] > 1 else {}  # with no captions, all tokens are as one frame
        return attn.to_out[0](event_attention(q, *keys, text.lengths, None, text.bias, **place).flatten(2))

    def _text_keys(self, text: TextGroups) -> Keys:
        attn = self.attn2
        k, v = attn.norm_k(attn.to_k(text.tokens)), attn.to_v(text.tokens)
        return Keys(k[:, text.rows].unflatten(-1, (attn.heads, -1)), v[:, text.rows].unflatten(-1, (attn.heads, -1)))


# diffusers' step caches look up how to read a block's result by its class.
TransformerBlockRegistry.register(MEVWanBlock, TransformerBlockMetadata(return_hidden_states_index=0))


_aten = torch.ops.aten
_ATTENTIONS = [
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_keep_attention = partial(create_selective_checkpoint_contexts, _ATTENTIONS)


def checkpoint_keeping_attention(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=_keep_attention)
