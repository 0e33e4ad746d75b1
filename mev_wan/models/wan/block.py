"""Wan's block on the fused ops, with the event branch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.models.attention import FeedForward
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mev_kernels.block import gated_residual, modulated_norm, residual_norm
from mev_wan.models.adapters.lora import is_plain_linear
from mev_wan.models.offload import is_hooked
from mev_wan.models.wan.attention import FusedSelfAttnProcessor, TextAttention
from mev_wan.models.wan.context import BlockContext, Linears
from mev_wan.models.wan.float8 import Float8Linear
from mev_wan.models.wan.self_attention import SparseAttention
from mev_wan.nn import LowRankEventAttention, TemporalCrossAttention, TimedText
from mev_wan.nn.norm import RotaryRMSNorm

MAX_GRAPHS = 64  # training, validation and each guidance pass take a graph, and again for each bucket's shape


class MEVWanBlock(WanTransformerBlock):
    """A low-rank branch works inside the text attention. A full-rank one follows that attention."""

    event_attn: LowRankEventAttention | TemporalCrossAttention | None
    # diffusers sets these two. The block checkpoints itself, so that a compiled block holds its own checkpoint.
    gradient_checkpointing = False
    _gradient_checkpointing_func: Callable[..., tuple[Tensor, Tensor, Tensor]]
    _compiled: Callable[..., Tensor] | None = None

    def __init__(
        self, dim: int, ffn_dim: int, heads: int, norm: bool, eps: float, image_dim: int | None, sparse: str | None
    ) -> None:
        super().__init__(dim, ffn_dim, heads, cross_attn_norm=norm, eps=eps, added_kv_proj_dim=image_dim)
        self.attn1.set_processor(FusedSelfAttnProcessor())
        self.attn2 = TextAttention(dim, heads, dim // heads, eps, 0.0, image_dim, dim // heads, WanAttnProcessor())
        for attn in (self.attn1, self.attn2):
            attn.norm_q, attn.norm_k = RotaryRMSNorm(dim, eps), RotaryRMSNorm(dim, eps)
        self.ffn = FusedFeedForward(dim, inner_dim=ffn_dim, activation_fn="gelu-approximate")
        self.event_attn = None
        self.to_gate_compress = nn.Linear(dim, dim) if sparse == "vsa" else None
        self.proj_l = nn.Linear(dim // heads, dim // heads) if sparse == "sla" else None

    def project(self, context: BlockContext) -> BlockContext:
        """Add this block's keys and values, which do not depend on the step."""
        text, events, branch = context.text, context.events, self.event_attn
        if isinstance(text, TimedText):
            rows = self.attn2.project(text.tokens)
            context = context._replace(text_keys=text.keys(*rows))
        if events is None or branch is None:
            return context
        if isinstance(branch, TemporalCrossAttention):
            return context._replace(event_keys=branch.project(events.tokens))
        count, length = events.tokens.shape[1:3]  # the captions are the text's last rows
        k, v = (x[:, x.shape[1] - count * length :].unflatten(1, (count, length)) for x in rows)
        return context._replace(event_keys=branch.project(k, v))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Beneath the hooks of diffusers' step caches and group offload, which the compiler refuses to trace."""
        compiled = torch.compile(MEVWanBlock._checkpointed, *args, **kwargs)
        self._compiled = torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS)(compiled)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: BlockContext | Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
        hint: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """`temb` is [B,6,D], or [B,T,6,D] for T frames or tokens with a timestep each.

        VACE's `hint` is computed and added here, so that a step cache which skips this block skips that too.
        """
        context = encoder_hidden_states
        context = context if isinstance(context, BlockContext) else BlockContext(context, None)
        run = self._compiled or MEVWanBlock._checkpointed
        x = run(self, hidden_states, context, temb if temb.ndim == 4 else temb[:, None], rotary_emb)
        return x if hint is None else x + hint()

    def _checkpointed(self, x: Tensor, *arguments: Any) -> Tensor:
        # With the last sum outside the checkpoint, recomputation stops before the product that it would add.
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return gated_residual(*self._gradient_checkpointing_func(self._run, x, *arguments)).view(x.shape)
        return gated_residual(*self._run(x, *arguments)).view(x.shape)

    def _run(
        self, x: Tensor, context: BlockContext, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, the feed-forward layer's update and its gate, grouped as in `by_timestep`."""
        shape = x.shape
        x, temb = by_timestep(x, temb)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + temb.float()).unbind(2)

        normed = modulated_norm(x, 1 + scale, shift, self.norm1.eps).view(shape)
        if isinstance(context.self_attention, SparseAttention):
            context = context._replace(self_attention=context.self_attention.in_block(self, normed, context))
        extras = {"context": context} if isinstance(self.attn1.processor, FusedSelfAttnProcessor) else {}
        update = self.attn1(normed, None, None, rotary_emb, **extras).reshape(x.shape)
        if isinstance(self.norm2, nn.LayerNorm) and not is_hooked(self.norm2):
            x, normed = residual_norm(x, update, gate, self.norm2.weight, self.norm2.bias, self.norm2.eps)
        else:
            x = gated_residual(x, update, gate)
            normed = self.norm2(x.view(shape))

        if context.text_keys is None and context.event_keys is None:
            context = self.project(context)
        update = self._attend_to_text(normed.view(shape), context).reshape(x.shape)
        if context.events is not None and isinstance(self.event_attn, TemporalCrossAttention):
            x = x + update
            update = self.event_attn(x.view(shape), context.events, keys=context.event_keys, **context.place)

        x, normed = residual_norm(x, update.view(x.shape), None, 1 + ffn_scale, ffn_shift, self.norm3.eps)
        # Without the copy, the gate would keep all six modulation tensors alive.
        return x, self.ffn(normed.view(shape), context.linears).reshape(x.shape), ffn_gate.contiguous()

    def _attend_to_text(self, x: Tensor, context: BlockContext) -> Tensor:
        if not isinstance(context.text, TimedText):
            return self.attn2(x, context.text, None, None)
        add_branch = None
        if context.events is not None and isinstance(self.event_attn, LowRankEventAttention):
            add_branch = partial(self.event_attn, keys=context.event_keys, events=context.events, **context.place)
        return self.attn2(x, context.text.tokens, context=context, branch=add_branch)


class ControlBlock(MEVWanBlock):
    """One of VACE's blocks, which read the conditioning frames. The first also reads the video's own tokens."""

    def __init__(self, dim: int, *sizes: Any, first: bool) -> None:
        super().__init__(dim, *sizes)
        self.proj_in, self.proj_out = nn.Linear(dim, dim) if first else None, nn.Linear(dim, dim)

    def forward(self, control: Tensor, video: Tensor, context: BlockContext, *arguments: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The next control block's input, and the hint for one of Wan's blocks."""
        if self.proj_in is not None:
            control = context.linears.get("proj_in", self.proj_in)(control) + video
        control = super().forward(control, context, *arguments)
        return control, context.linears.get("proj_out", self.proj_out)(control)


def by_timestep(x: Tensor, temb: Tensor) -> tuple[Tensor, Tensor]:
    """With a timestep for each frame, x [B,F·P,D] as [B·F,P,D] and temb [B,F,…] as [B·F,1,…]: nothing is repeated
    for each token. Otherwise both stay as they are."""
    if temb.shape[1] in (1, x.shape[1]):
        return x, temb
    return x.reshape(len(x) * temb.shape[1], -1, x.shape[2]), temb.flatten(0, 1)[:, None]


class FusedFeedForward(FeedForward):
    def forward(self, x: Tensor, linears: Linears | None = None) -> Tensor:
        """In sampling, cuBLAS applies the activation as it writes the product, which spares a pass over it."""
        up: Any = (linears or {}).get("ffn.net.0.proj", self.net[0].proj)
        if isinstance(down := (linears or {}).get("ffn.net.2", self.net[2]), Float8Linear):
            return down(up(x), gelu=True)
        eager_on_nvidia = x.is_cuda and not (torch.version.hip or torch.compiler.is_compiling())
        fusible = eager_on_nvidia and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"))
        if fusible and is_plain_linear(up) and up.bias.dtype == x.dtype:
            hidden = torch._addmm_activation(up.bias, x.flatten(0, 1), up.weight.T, use_gelu=True)
            return down(hidden.unflatten(0, x.shape[:2]))
        return down(self.net[0].gelu(up(x)))


_aten = torch.ops.aten
_ATTENTIONS = [
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_keep_attention = partial(create_selective_checkpoint_contexts, _ATTENTIONS)
# Gradient checkpointing that keeps self-attention's output: recomputing it is two thirds of a forward pass.
checkpoint_keeping_attention = partial(checkpoint, use_reentrant=False, context_fn=_keep_attention)

# diffusers' step caches look up how to read a block's result by its class.
TransformerBlockRegistry.register(MEVWanBlock, TransformerBlockMetadata(return_hidden_states_index=0))
