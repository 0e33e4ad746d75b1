"""diffusers' Wan transformer, conditioned on timed events."""

import copy
from collections.abc import Callable, Iterator, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate import dispatch_model, init_empty_weights
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.configuration_utils import register_to_config
from diffusers.hooks import FasterCacheConfig, FirstBlockCacheConfig, TextKVCacheConfig
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from diffusers.utils import apply_lora_scale
from einops import rearrange
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from mev_kernels.block import modulated_norm
from mev_wan.errors import InputError, checked
from mev_wan.models.adapters.bindings import BINDING_PARTS, bind_events, check_bindings, set_bindings
from mev_wan.models.adapters.branch import is_quantised, new_branch
from mev_wan.models.adapters.loaded_styles import WithStyles
from mev_wan.models.adapters.lora import lora_layers
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import new_adapter
from mev_wan.models.folder import HUB_OPTIONS, download
from mev_wan.models.offload import is_hooked, is_offloaded
from mev_wan.models.sampling import is_vace
from mev_wan.models.wan.attention import FusedSelfAttnProcessor
from mev_wan.models.wan.block import ControlBlock, MEVWanBlock, by_timestep, checkpoint_keeping_attention
from mev_wan.models.wan.checkpoint import load_transformer
from mev_wan.models.wan.checkpoint_keys import is_diffusers_layout
from mev_wan.models.wan.context import BlockContext, Prompt
from mev_wan.models.wan.context_parallel import Shard
from mev_wan.models.wan.self_attention import SelfAttention, SparseAttention
from mev_wan.models.window import time_frequencies
from mev_wan.nn import EventCondition, ReRoPE, TimedText


class MEVWanTransformer3DModel(WithStyles, WanTransformer3DModel):
    """Wan with a gated temporal cross-attention in each block. Without events it gives diffusers' result.

    `event_preset` names the branch's binding, or is None for no branch. `event_rank` is None for a full-rank branch.
    With `captions_in_text`, or with no branch, the captions also join, under `text_binding`, Wan's own text attention.
    `sparse_attention` is the self-attention that the weights were trained with: "vsa", "sla", or None for dense.
    With `vace_layers` it is Wan-VACE, whose control blocks each give a hint to one of those layers.
    """

    _no_split_modules: ClassVar = ["MEVWanBlock", "ControlBlock"]
    _repeated_blocks: ClassVar = ["MEVWanBlock", "ControlBlock"]
    _keep_in_fp32_modules: ClassVar = [*WanTransformer3DModel._keep_in_fp32_modules, "gate", *BINDING_PARTS]
    _cp_plan = None  # diffusers' plan would bind a shard's tokens to the wrong frames: see enable_context_parallel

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
        event_rank: int | None = None,
        captions_in_text: bool = False,
        sparse_attention: str | None = None,
        text_binding: str = "default",
        vace_layers: Sequence[int] = (),
        vace_in_channels: int = 96,
    ) -> None:
        # diffusers reads the config's keys off this signature, and has already stored their values.
        super().__init__(**_settings_for(WanTransformer3DModel, self.config) | {"num_layers": 0})
        self.register_to_config(num_layers=num_layers)
        sizes = num_attention_heads * attention_head_dim, ffn_dim, num_attention_heads, cross_attn_norm
        self.blocks.extend(MEVWanBlock(*sizes, eps, added_kv_proj_dim, sparse_attention) for _ in range(num_layers))
        self.vace_blocks = nn.ModuleList(
            ControlBlock(*sizes, eps, added_kv_proj_dim, None, first=n == 0) for n in range(len(vace_layers))
        )
        if vace_layers:
            self.vace_patch_embedding = nn.Conv3d(vace_in_channels, sizes[0], *[self.config.patch_size] * 2)
        self.context_group: ProcessGroup | None = None
        self.style_loras, self.fused_styles, self.unstyled = {}, [], {}
        self.set_event_branch(event_preset, event_rank, captions_in_text, text_binding)

    @classmethod
    def from_wan(cls, stock: WanTransformer3DModel, event_preset: str | None = "default") -> "MEVWanTransformer3DModel":
        """A model that shares `stock`'s weights, quantised or not, and so costs only the branch's memory."""
        if is_offloaded(stock):
            raise InputError("this transformer has offload or casting hooks: enable them after converting it")
        with init_empty_weights(include_buffers=False):
            model = cls(**_settings_for(WanVACETransformer3DModel, stock.config), event_preset=None)
        weights = dict(stock.named_parameters())
        if strange := sorted(weights.keys() ^ dict(model.named_parameters()).keys()):
            raise InputError(
                f"from_wan takes a stock Wan transformer, and this one differs at {strange[0]}: "
                "load LoRAs and fuse projections afterwards"
            )
        for name, weight in weights.items():
            owner, _, attribute = name.rpartition(".")
            layer = stock.get_submodule(owner)
            if isinstance(layer, nn.Linear) and (type(layer) is not nn.Linear or is_quantised(layer.weight)):
                model.set_submodule(owner, layer)
            else:
                setattr(model.get_submodule(owner), attribute, nn.Parameter(weight.detach(), weight.requires_grad))
        model.rope = copy.deepcopy(stock.rope)
        for ours, theirs in zip(model.attn_processors.values(), stock.attn_processors.values(), strict=True):
            ours._attention_backend = getattr(theirs, "_attention_backend", None)
        kept = {key: stock.config[key] for key in ("_name_or_path", "quantization_config") if key in stock.config}
        model.register_to_config(**kept)
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            if hasattr(stock, name):
                setattr(model, name, getattr(stock, name))
        model.add_event_branch(event_preset)
        if device_map := getattr(stock, "hf_device_map", None):  # a hook that `stock` lacks would pin it to a device
            dispatch_model(model, device_map, force_hooks=is_hooked(stock))
        return model.train(stock.training)

    @classmethod
    def from_single_file(
        cls, path: str | Path, event_preset: str | None = None, **kwargs: Any
    ) -> "MEVWanTransformer3DModel":
        """A safetensors or GGUF checkpoint in one file. `config` and `subfolder` say where its settings are."""
        model = load_transformer(super().from_single_file, Path(path).expanduser(), **kwargs)
        model.add_event_branch(event_preset)
        return model.eval()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "MEVWanTransformer3DModel":
        """Load one of ours, or a stock checkpoint, which gains a new event branch."""
        source, subfolder = str(pretrained_model_name_or_path), kwargs.get("subfolder") or ""
        kwargs.setdefault("use_safetensors", True)
        if "event_preset" in (config := cls.load_config(source, **kwargs)):
            return super().from_pretrained(source, **kwargs)
        preset, folder = kwargs.pop("event_preset", "default"), Path(source)
        if not folder.is_dir():
            hub_options = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
            folder = download("model", source, [Path(subfolder, "*.safetensors").as_posix()], hub_options)
        if not is_diffusers_layout(folder / subfolder):
            return cls.from_single_file(folder / subfolder, preset, config=str(folder), **kwargs)
        stock = WanVACETransformer3DModel if is_vace(config) else WanTransformer3DModel
        return cls.from_wan(stock.from_pretrained(source, **kwargs), preset)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """The event adapter's LoRA is saved merged into the weights, and stays as it is in this model."""
        check_bindings(self)
        layers = lora_layers(self)
        try:
            for name, layer in layers.items():
                self.set_submodule(name, layer.plain(merged=True))
            super().save_pretrained(*args, **kwargs)
        finally:
            for name, layer in layers.items():
                self.set_submodule(name, layer)

    def add_event_branch(self, preset: str | None = "default") -> None:
        """Give each block a new, untrained branch in this preset's usual design, in the place of any that it has.

        None removes it.
        """
        design = checked(AdapterDesign, {"event_preset": preset or "default"})
        self.set_event_branch(preset, design.branch_rank, design.captions_in_text, design.text_binding)

    def set_event_branch(
        self, preset: str | None, rank: int | None, captions_in_text: bool, text_binding: str = "default"
    ) -> None:
        preset = None if rank == 0 else preset
        set_bindings(self, preset, text_binding if captions_in_text or preset is None else None)
        for block in self.blocks:
            block.event_attn = new_branch(block, rank if preset else 0, self.config, "attn2", {"norm": "norm2"})
        design = {"event_preset": preset, "captions_in_text": captions_in_text, "text_binding": text_binding}
        self.register_to_config(event_rank=rank, **design)
        alone = design | {"branch_rank": rank, "lora_rank": 0, "given_frames": False}
        self.event_adapter = None if preset is None else new_adapter(checked(AdapterDesign, alone))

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
        """Those of diffusers' step caches that assume another kind of pipeline are refused."""
        if isinstance(config, TextKVCacheConfig):
            raise InputError("TextKVCache is not for Wan, and the pipeline already projects the text's keys only once")
        if isinstance(config, FasterCacheConfig) and not config.is_guidance_distilled:
            raise InputError("Wan runs guidance's halves apart, so FasterCache needs is_guidance_distilled=True")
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
        self_attention: SelfAttention | None = None,
        keyframes: tuple[Tensor, Sequence[float]] | None = None,
        binding: ReRoPE | None = None,  # in the place of the default, for a model with no adapter
        control_hidden_states: Tensor | None = None,  # VACE's, as diffusers' class takes them
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """Wan's call, plus `events` (tokens as the text encoder gives them) and each latent frame's time [B,F].

        `timestep` is [B], or [B,F] for each latent frame, or [B,N] for each token.
        `self_attention` replaces the model's own, as does a `TimeWindow` under "window" in `attention_kwargs`.
        `keyframes` are pictures' latents [B,C,K,h,w], and their positions among the latent frames. Each is one more
        frame of tokens, at timestep 0 and with its time at the end of `frame_times`, and is left out of the result.
        """
        self = self.for_one_pass()
        prompt = encoder_hidden_states
        if not isinstance(prompt, Prompt):
            prompt = Prompt(prompt, events, frame_times, binding=binding)
        elif events is not None:
            raise InputError("give the events to prepare(), along with the text")
        rotary_emb, length = self.rope(hidden_states), hidden_states.shape[2]
        positions = keyframes[1] if keyframes else ()
        if keyframes is not None:
            hidden_states = torch.cat([hidden_states, keyframes[0].expand(len(hidden_states), -1, -1, -1, -1)], 2)
            timestep = pad(timestep.reshape(len(timestep), -1).expand(-1, length), (0, len(positions)))
            rotary_emb = self._with_keyframes(rotary_emb, length, positions)
        patches = self.patch_embedding(hidden_states)
        batch, _, frames, rows, _ = patches.shape
        if len(prompt.text) == 1:  # as diffusers' attention broadcasts it
            prompt = prompt._replace(text=prompt.text.expand(batch, -1, -1))
        if prompt.events is not None and (prompt.frame_times is None or prompt.frame_times.shape != (batch, frames)):
            raise InputError(f"events need frame_times of shape {[batch, frames]}: each latent frame's time in seconds")

        # `_context` embeds the text, so an empty one goes in here.
        temb, modulation, _, image = self.condition_embedder(
            timestep.flatten(), prompt.text[:, :0], encoder_hidden_states_image, timestep[0].numel()
        )
        modulation = modulation.unflatten(2, (6, -1))
        x = patches.flatten(2).transpose(1, 2).contiguous()
        shard = None if self.context_group is None else Shard.of(self.context_group, x.shape[1], frames)
        if shard is not None:
            if isinstance(self._cache_config, FirstBlockCacheConfig):
                raise InputError("under context parallelism, FirstBlockCache's ranks would skip different steps")
            x, temb, modulation, *rotary_emb = map(shard.cut, (x, temb, modulation, *rotary_emb))
        self_attention = (attention_kwargs or {}).get("window") or self_attention or SparseAttention()
        plan = self_attention.plan(self, patches, positions)
        if (plan or shard) and not all(isinstance(b.attn1.processor, FusedSelfAttnProcessor) for b in self.all_blocks):
            fault = "an attention processor has been replaced, and takes no window, sparsity or context parallelism"
            raise InputError(f'{fault}: pass `self_attention="dense"`')
        contexts = [c._replace(shard=shard, self_attention=plan) for c in self._contexts(prompt, image, len(positions))]
        hints = self._hints(control_hidden_states, x, contexts[len(self.blocks) :], modulation, rotary_emb)
        for index, block in enumerate(self.blocks):
            hint = {"hint": hints.__next__} if index in self.config.vace_layers else {}
            x = block(x, contexts[index], modulation, rotary_emb, **hint)

        shape = x.shape
        x, temb = by_timestep(x, temb)
        shift, scale = (self.scale_shift_table.to(x.device) + temb.to(x.device)[:, :, None]).unbind(2)
        head = (prompt.linears or [{}])[-1].get("proj_out", self.proj_out)
        x = head(modulated_norm(x, 1 + scale, shift, self.norm_out.eps).view(shape))
        if shard is not None:
            x = shard.gather(x)
        sizes = dict(zip("tyx", self.config.patch_size, strict=True), f=frames, h=rows)
        sample = rearrange(x, "b (f h w) (t y x c) -> b c (f t) (h y) (w x)", **sizes)[:, :, :length]
        return Transformer2DModelOutput(sample) if return_dict else (sample,)

    def _hints(self, control: Any, video: Tensor, contexts: list[BlockContext], *arguments: Any) -> Iterator[Tensor]:
        """Each control block runs only when its hint is wanted, so one hint is in memory at a time."""
        if control is None:
            raise InputError("VACE needs `control_hidden_states`")
        control = self.vace_patch_embedding(control).flatten(2).transpose(1, 2).contiguous()
        control = control if contexts[0].shard is None else contexts[0].shard.cut(control)
        for block, context in zip(self.vace_blocks, contexts, strict=True):
            control, hint = block(control, video, context, *arguments)
            yield hint

    @property
    def all_blocks(self) -> list[Any]:
        """Wan's, and then VACE's. A prompt's `linears` are in this order."""
        return [*self.blocks, *self.vace_blocks]

    def _with_keyframes(self, tables: Sequence[Tensor], length: int, positions: Sequence[float]) -> tuple[Tensor, ...]:
        """RoPE's cosines and sines [1,N,1,d], and after them the first frame's, moved in time to each position."""
        angles = torch.tensor(positions, dtype=torch.float64).outer(time_frequencies(self.rope).repeat_interleave(2))
        extended = []
        for table, timed in zip(tables, (angles.cos(), angles.sin()), strict=True):
            more = table[0, : table.shape[1] // length, 0].repeat(len(positions), 1, 1)
            more[..., : timed.shape[1]] = timed[:, None].to(table)
            extended.append(torch.cat([table, more.view(1, -1, 1, table.shape[3])], 1))
        return tuple(extended)

    def _contexts(self, prompt: Prompt, image: Tensor | None, keyframes: int) -> list[BlockContext]:
        """What each block attends to, with its keys already projected if the prompt can keep them."""
        eager, blocks = not torch.compiler.is_compiling(), self.all_blocks
        plain = all(type(block.attn2.processor) is WanAttnProcessor for block in blocks)
        memo = prompt.memo if eager and plain and not torch.is_grad_enabled() else None
        if memo is not None and id(self) in memo:
            return [context._replace(image=image) for context in memo[id(self)]]
        shared = self._context(prompt, image, plain, keyframes)
        contexts = [shared._replace(linears=own) for own in (prompt.linears or [{}] * len(blocks))[: len(blocks)]]
        if memo is not None:
            weights = [block.attn2.norm_k.weight for block in blocks]
            # An offloaded or sharded block has its weights only during its own pass.
            here = all(type(weight) is nn.Parameter and weight.device == prompt.text.device for weight in weights)
            if here and not is_offloaded(self):
                contexts = [block.project(context) for block, context in zip(blocks, contexts, strict=True)]
            memo[id(self)] = contexts
        if eager:
            for context in contexts if memo is not None else contexts[:1]:
                context.mark_varying_sizes()
        return contexts

    def _context(self, prompt: Prompt, image: Tensor | None, plain: bool, keyframes: int) -> BlockContext:
        """This is where a timeline becomes attention. `plain` says that the text attention has Wan's own processor."""
        text, embed, config = prompt.text, self.condition_embedder.text_embedder, self.config
        events = captions = None
        if prompt.events is not None and prompt.frame_times is not None:
            timing = prompt.events.to(text.device, text.dtype), prompt.frame_times.to(text.device), keyframes
            captions, events = bind_events(self, *timing, prompt.binding)
            if events is not None and config.event_rank is None:
                events = events._replace(tokens=embed(events.tokens))
        if plain and (image is not None or config.added_kv_proj_dim is None):
            timed = TimedText.of(text, captions)
            return BlockContext(timed._replace(tokens=embed(timed.tokens)), events, image=image)
        if captions is not None:
            raise InputError("events need Wan's own processor in its text attention, and an image model its image")
        return BlockContext(embed(text) if image is None else torch.cat([image, embed(text)], 1), events)


def _settings_for(stock: type, config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key in signature(stock).parameters}
