"""diffusers' Wan transformer, conditioned on timed events."""

import copy
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, ClassVar

import torch
from accelerate import dispatch_model, init_empty_weights
from diffusers import FirstBlockCacheConfig, WanTransformer3DModel
from diffusers.configuration_utils import register_to_config
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from diffusers.utils import apply_lora_scale
from einops import rearrange
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mev_kernels.block import modulated_norm
from mev_wan.errors import InputError
from mev_wan.models.adapters.lora import lora_layers
from mev_wan.models.adapters.styles import TensorOffsets
from mev_wan.models.offload import is_offloaded
from mev_wan.models.wan.block import MEVWanBlock, checkpoint_keeping_attention
from mev_wan.models.wan.context import (
    BlockContext,
    Prompt,
    collapse_padding,
    mark_varying_sizes,
    with_captions,
)
from mev_wan.models.wan.context_parallel import Shard
from mev_wan.models.wan.layers import FusedSelfAttnProcessor
from mev_wan.models.wan.shortcuts import check_step_cache
from mev_wan.nn import EventCondition, ReRoPE
from mev_wan.nn.baselines import HardMask, PlainRoPE

PRESETS: dict[str, Callable[[], ReRoPE]] = {
    "default": ReRoPE,
    "paper": partial(ReRoPE, window=False),
    "hard-mask": HardMask,
    "plain-rope": PlainRoPE,
}


class MEVWanTransformer3DModel(WanTransformer3DModel):
    """Wan with a gated temporal cross-attention in each block. Without events it gives stock Wan's result.

    `event_preset` is "default" (ReRoPE and its window), "paper" (the rotation alone), a baseline ("hard-mask",
    "plain-rope"), or None for no branch at all.
    With no branch, captions share the softmax of Wan's text attention, each within its window.
    """

    _no_split_modules: ClassVar = ["MEVWanBlock"]
    _repeated_blocks: ClassVar = ["MEVWanBlock"]
    _keep_in_fp32_modules: ClassVar = [*WanTransformer3DModel._keep_in_fp32_modules, "gate"]
    _cp_plan = None  # stock's plan would bind a shard's tokens to the wrong frames: see enable_context_parallel

    @register_to_config
    def __init__(
        self,
        patch_size: tuple[int, ...] = (1, 2, 2),
        num_attention_heads: int = 40,
        attention_head_dim: int = 128,
        in_channels: int = 16,
        out_channels: int = 16,
        text_dim: int = 4096,
        freq_dim: int = 256,
        ffn_dim: int = 13824,
        num_layers: int = 40,
        cross_attn_norm: bool = True,
        qk_norm: str | None = "rms_norm_across_heads",
        eps: float = 1e-6,
        image_dim: int | None = None,
        added_kv_proj_dim: int | None = None,
        rope_max_seq_len: int = 1024,
        pos_embed_seq_len: int | None = None,
        event_preset: str | None = "default",
    ) -> None:
        # diffusers reads the config's keys off this signature, and has already stored their values.
        super().__init__(**{key: value for key, value in _settings(self.config).items() if key != "event_preset"})
        for block in self.blocks:
            MEVWanBlock.adopt(block)
        self.context_group: ProcessGroup | None = None
        self.style_offsets = TensorOffsets()
        self.add_event_branch(event_preset)

    @classmethod
    def from_wan(cls, stock: WanTransformer3DModel, event_preset: str | None = "default") -> "MEVWanTransformer3DModel":
        """A model that shares `stock`'s weights, and so costs only the branch's memory. `stock` keeps working."""
        if is_offloaded(stock):
            raise InputError("this transformer has offload or casting hooks: enable them after converting it")
        with init_empty_weights(include_buffers=False):
            model = cls(**_settings(stock.config) | {"event_preset": None})
        weights = stock.state_dict()
        if strange := sorted(weights.keys() ^ model.state_dict().keys()):
            raise InputError(
                f"from_wan takes a stock Wan transformer, and this one differs at {strange[0]}: "
                "load LoRAs, quantise and fuse projections afterwards"
            )
        model.load_state_dict(weights, assign=True)
        model.rope = copy.deepcopy(stock.rope)
        for ours, theirs in zip(model.attn_processors.values(), stock.attn_processors.values(), strict=True):
            ours._attention_backend = getattr(theirs, "_attention_backend", None)
        model.register_to_config(_name_or_path=stock.config.get("_name_or_path", ""))
        model.add_event_branch(event_preset)
        if device_map := getattr(stock, "hf_device_map", None):
            dispatch_model(model, device_map, force_hooks=True)
        return model.train(stock.training)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "MEVWanTransformer3DModel":
        """Load one of ours, or a stock checkpoint, which gains a new event branch."""
        kwargs.setdefault("use_safetensors", True)
        if "event_preset" in cls.load_config(pretrained_model_name_or_path, **kwargs):
            return super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        preset = kwargs.pop("event_preset", "default")
        return cls.from_wan(WanTransformer3DModel.from_pretrained(pretrained_model_name_or_path, **kwargs), preset)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """The event adapter's LoRA is saved merged into the weights, and stays as it is in this model."""
        self.style_offsets.follow(self)
        layers = lora_layers(self)
        try:
            for name, layer in layers.items():
                self.set_submodule(name, layer.plain(merged=True))
            super().save_pretrained(*args, **kwargs)
        finally:
            for name, layer in layers.items():
                self.set_submodule(name, layer)

    def fuse_lora(self, *args: Any, **kwargs: Any) -> None:
        for layer in self.modules():  # peft merges in place, and `from_wan`'s stock model holds the same memory
            for weight in layer.base_layer.parameters() if hasattr(layer, "base_layer") else ():
                weight.data = weight.data.clone()
        super().fuse_lora(*args, **kwargs)
        self.style_offsets.follow(self, fusing=True)

    def unload_lora(self) -> None:
        super().unload_lora()
        self.style_offsets.follow(self)

    def add_event_branch(self, preset: str | None = "default") -> None:
        """Give each block a new, untrained branch, in the place of any that it has. None removes it."""
        if preset is not None and preset not in PRESETS:
            raise InputError(f"unknown event preset {preset!r}: choose from {', '.join(PRESETS)}")
        self.rerope = PRESETS[preset or "default"]()
        for block in self.blocks:
            block.event_attn = None if preset is None else block.new_event_branch()
        self.register_to_config(event_preset=preset)

    def enable_gradient_checkpointing(self, gradient_checkpointing_func: Callable[..., Tensor] | None = None) -> None:
        """By default the backward pass recomputes each block, all but its self-attention."""
        super().enable_gradient_checkpointing(gradient_checkpointing_func or checkpoint_keeping_attention)

    def enable_context_parallel(self, group: ProcessGroup) -> None:
        """Share each video's tokens among the group's ranks, which must all make the same calls and average their
        gradients. Every rank gets the whole result."""
        if (heads := self.config.num_attention_heads) % group.size():
            raise InputError(f"{group.size()} ranks cannot share {heads} heads")
        self.context_group = group

    def enable_cache(self, config: Any) -> None:
        check_step_cache(config)
        super().enable_cache(config)

    def prepare(self, text: Tensor, events: EventCondition | None = None, frame_times: Tensor | None = None) -> Prompt:
        """Pass the result in the text's place, and sampling projects its keys once for all steps.

        It keeps them from its first pass, so prepare again after changing the weights or a LoRA's scale.
        """
        return Prompt(text, events, frame_times, memo={})

    @apply_lora_scale("attention_kwargs")
    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor | Prompt,
        encoder_hidden_states_image: Tensor | None = None,
        return_dict: bool = True,
        attention_kwargs: dict[str, Any] | None = None,
        events: EventCondition | None = None,
        frame_times: Tensor | None = None,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """Stock's call, plus `events` (tokens as the text encoder gives them) and each latent frame's time [B,F].

        A `TimeWindow` under "window" in `attention_kwargs` limits self-attention.
        """
        self.style_offsets.follow(self)
        prompt = encoder_hidden_states
        if not isinstance(prompt, Prompt):
            prompt = Prompt(prompt, events, frame_times, memo=None)
        elif events is not None:
            raise InputError("give the events to prepare(), along with the text")
        patches = self.patch_embedding(hidden_states)
        batch, _, frames, rows, _ = patches.shape
        if len(prompt.text) == 1:  # stock's attention broadcasts it
            prompt = prompt._replace(text=prompt.text.expand(batch, -1, -1))
        if prompt.events is not None and (prompt.frame_times is None or prompt.frame_times.shape != (batch, frames)):
            raise InputError(f"events need frame_times of shape {[batch, frames]}: each latent frame's time in seconds")

        # Wan2.2 has a timestep for each token. The text is embedded with its context, so none goes in here.
        temb, modulation, _, image = self.condition_embedder(
            timestep.flatten(), prompt.text[:, :0], encoder_hidden_states_image, timestep[0].numel()
        )
        modulation, rotary_emb = modulation.unflatten(2, (6, -1)), self.rope(hidden_states)
        x = patches.flatten(2).transpose(1, 2).contiguous()
        shard = None if self.context_group is None else Shard.of(self.context_group, x.shape[1], frames)
        if shard is not None:
            if isinstance(self._cache_config, FirstBlockCacheConfig):
                raise InputError("under context parallelism, FirstBlockCache's ranks would skip different steps")
            x, temb, modulation, *rotary_emb = map(shard.cut, (x, temb, modulation, *rotary_emb))
        window = (attention_kwargs or {}).get("window")
        plan = None if window is None else window.plan(self.rope, patches)
        if plan is not None and not all(isinstance(b.attn1.processor, FusedSelfAttnProcessor) for b in self.blocks):
            raise InputError('this attention processor takes no window: pass self_attention="dense"')
        for block, context in zip(self.blocks, self._contexts(prompt, image), strict=True):
            x = block(x, context._replace(shard=shard, window=plan), modulation, rotary_emb)

        shift, scale = (self.scale_shift_table.to(x.device) + temb.to(x.device)[:, :, None]).unbind(2)
        x = self.proj_out(modulated_norm(x, 1 + scale, shift, self.norm_out.eps))
        if shard is not None:
            x = shard.gather(x)
        sizes = dict(zip("tyx", self.config.patch_size, strict=True), f=frames, h=rows)
        sample = rearrange(x, "b (f h w) (t y x c) -> b c (f t) (h y) (w x)", **sizes)
        return Transformer2DModelOutput(sample) if return_dict else (sample,)

    def _contexts(self, prompt: Prompt, image: Tensor | None) -> list[BlockContext]:
        """What each block attends to, with its keys already projected if the prompt can keep them."""
        eager = not torch.compiler.is_compiling()
        memo = prompt.memo if eager and image is None and not torch.is_grad_enabled() else None
        if memo is not None and id(self) in memo:
            return memo[id(self)]
        contexts = [self._context(prompt, image)] * len(self.blocks)
        if memo is not None:
            weights = [block.attn2.norm_k.weight for block in self.blocks]
            # An offloaded or sharded block has its weights only during its own pass.
            here = all(type(weight) is nn.Parameter and weight.device == prompt.text.device for weight in weights)
            if here and not is_offloaded(self):
                contexts = [block.project(contexts[0]) for block in self.blocks]
            memo[id(self)] = contexts
        if eager:
            for context in contexts if memo is not None else contexts[:1]:
                mark_varying_sizes(context)
        return contexts

    def _context(self, prompt: Prompt, image: Tensor | None) -> BlockContext:
        text, embed, events = prompt.text, self.condition_embedder.text_embedder, None
        if prompt.events is not None and prompt.frame_times is not None:
            condition = prompt.events.to(text.device, text.dtype)
            events = self.rerope.bind(condition, prompt.frame_times.to(text.device))
        plain = self.config.added_kv_proj_dim is None and image is None
        plain = plain and all(type(block.attn2.processor) is WanAttnProcessor for block in self.blocks)

        groups = collapse_padding(text) if plain and not text.requires_grad else None  # each row has its own gradient
        if events is not None and self.config.event_preset is None:
            if groups is None:
                raise InputError("events need an event branch, or else stock Wan's text attention on frozen text")
            groups, events = with_captions(groups, events), None
        if events is not None:
            events = events._replace(tokens=embed(events.tokens))
        if groups is not None:
            return BlockContext(groups._replace(tokens=embed(groups.tokens)), events)
        return BlockContext(embed(text) if image is None else torch.cat([image, embed(text)], 1), events)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in config.items() if key in signature(MEVWanTransformer3DModel.__init__).parameters
    }
