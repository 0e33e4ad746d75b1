"""All that is particular to each host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any, Literal

import diffusers
from diffusers.utils import is_torchvision_available
from diffusers.utils.torch_utils import unwrap_module
from einops import rearrange
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.settings import SHAPE_KEYS, WAN
from mev_wan.models.adapters.weights import LORA_TARGETS, add_adapter
from mev_wan.models.folder import EXPERTS
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel

_VIDEO, _TOKENS = "b c (f t) (h y) (w x)", "b (f h w) (c t y x)"


@dataclass(frozen=True, eq=False)
class Host:
    """A diffusers transformer whose blocks take and return the video's tokens [B, F·P, D], frame-major.

    Only `model` and `fps` have no default. What is left at None is found from the model or its pipeline.
    """

    model: type
    text_projection: str | None = None  # for joint attention: the layer that embeds the text, one token at a time
    start_from: Mapping[str, str] = field(default_factory=dict)  # a full-rank branch's part: the block's layer to copy
    latent_frames: Callable[[dict[str, Any]], int | None] | None = None  # from `forward`'s arguments, by name
    frame_stride: str | None = None  # the pipeline's attribute for the VAE's stride in time
    fps: float | Callable[[Any], float] = 0  # a number, or a function of the transformer's config
    blocks: str | tuple[str, ...] | None = None
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    shape_keys: tuple[str, ...] = ("num_layers", "num_attention_heads", "attention_head_dim", "in_channels")
    latents_decoded_together: int = 1  # after the first latent frame, the VAE needs a multiple of this many
    text_attention: str = "attn2"  # each block's cross-attention, unless the host has a `text_projection` instead
    layout: Literal["BCFHW", "BFCHW", "tokens"] = "BCFHW"  # of the latents that `forward` takes
    flow: Literal["1000", "unit", "reversed"] | None = "1000"  # pure noise is timestep 1000, 1 or 0; None: not a flow
    arguments: Callable[[Any, Tensor], dict[str, Any]] | None = None  # more that `forward` needs, from config, latents
    pipelines: tuple[str, ...] = ()  # the classes that denoise the whole video at once; empty to try any
    leading_frames_with: tuple[str, ...] = ()  # the pipeline's options that put extra frames before the video's
    after_encoder: Callable[[Any, Tensor, Tensor], Tensor] | None = None  # (pipeline, text, mask) to the model's text
    control_blocks: str | None = None  # they read the captions, but are no part of an adapter
    norm_before_text: str | None = None  # puts a full-rank branch right after the text attention, not after the block
    family: str | None = None  # the class whose adapters it shares
    trained_frames: Callable[[Any], int] | None = None  # from the config, if a longer video needs a window
    add_adapter: Callable[[Any, Any], None] | None = None  # for a model that takes events itself: (model, design)
    timeline_pipeline: type | None = None  # one that takes timelines itself, and loads and saves its adapters

    @property
    def name(self) -> str:
        """As adapters store it."""
        return self.family or self.model.__name__

    def takes_timelines(self, holder: Any) -> bool:
        return self.timeline_pipeline is not None and isinstance(holder, self.timeline_pipeline)

    def block_lists(self, model: nn.Module) -> tuple[str, ...]:
        if self.blocks is not None:
            return (self.blocks,) if isinstance(self.blocks, str) else self.blocks
        lists = ((name, child) for name, child in model.named_children() if isinstance(child, nn.ModuleList))
        return tuple(name for name, blocks in lists if name.endswith("blocks") and len(blocks))

    def all_blocks(self, model: nn.Module) -> list[Any]:
        return [block for name in self.block_lists(model) for block in getattr(model, name)]

    def adapted_blocks(self, model: nn.Module) -> list[Any]:
        lists = (name for name in self.block_lists(model) if name != self.control_blocks)
        return [block for name in lists for block in getattr(model, name)]

    def has_text_attention(self, model: nn.Module) -> bool:
        return all(getattr(block, self.text_attention, None) is not None for block in self.all_blocks(model))

    def frames_in(self, arguments: dict[str, Any]) -> int | None:
        """How many latent frames a call of `forward` holds."""
        if self.latent_frames is not None:
            return self.latent_frames(arguments)
        if self.layout == "tokens":
            return arguments.get("num_frames")
        return arguments["hidden_states"].shape[self.layout.index("F")]

    def rate(self, config: Any) -> float:
        return self.fps(config) if callable(self.fps) else self.fps

    def call_arguments(
        self, model: Any, latents: Tensor, timestep: Tensor, text: Tensor, text_mask: Tensor | None
    ) -> dict[str, Any]:
        """The arguments of `forward` for latents [B,C,F,H,W]. If it takes no text mask, the padding is zeroed."""
        accepted = signature(type(model).forward).parameters
        arguments: dict[str, Any] = {"hidden_states": latents, "timestep": timestep, "encoder_hidden_states": text}
        if self.layout == "BFCHW":
            arguments["hidden_states"] = latents.transpose(1, 2)
        elif self.layout == "tokens":
            arguments["hidden_states"] = rearrange(latents, f"{_VIDEO} -> {_TOKENS}", **_patches(model, latents))
            arguments |= zip(("num_frames", "height", "width"), latents.shape[2:], strict=True)
        if "encoder_attention_mask" in accepted:
            mask = text.new_ones(text.shape[:2]).bool() if text_mask is None else text_mask
            arguments["encoder_attention_mask"] = mask
        elif text_mask is not None:
            arguments["encoder_hidden_states"] = text * text_mask[..., None].bool()
        if "sigma" in accepted:  # LTX-2's name for each video's timestep
            arguments["sigma"] = timestep
        if model.config.get("guidance_embeds"):  # a distilled model: a guidance scale of 1, in its units
            arguments["guidance"] = timestep.new_full((len(latents),), 1000)
        return arguments | (self.arguments(model.config, latents) if self.arguments else {}) | {"return_dict": False}

    def as_latents(self, model: Any, output: Tensor, latents: Tensor) -> Tensor:
        """The model's output in the layout of `latents`."""
        if self.layout == "tokens":
            return rearrange(output, f"{_TOKENS} -> {_VIDEO}", **_patches(model, latents))
        return output.transpose(1, 2) if self.layout == "BFCHW" else output


def _ltx_frames(arguments: dict[str, Any]) -> int | None:
    """The condition pipeline gives each token's (time, row, column) in the place of `num_frames`."""
    if (coords := arguments.get("video_coords")) is None:
        return arguments.get("num_frames")
    frames = int((coords[0, 1:] == coords[0, 1:, :1]).all(0).sum())
    if coords.shape[2] % frames:
        return None
    times = coords[:, 0].unflatten(1, (frames, -1))
    return frames if bool((times == times[..., :1]).all()) else None


def _no_sound(config: Any, latents: Tensor) -> dict[str, Any]:
    """One empty audio token, which the video does not read."""
    width = config.caption_channels if config.use_prompt_embeddings else config.audio_cross_attention_dim
    return {
        "audio_hidden_states": latents.new_zeros(len(latents), 1, config.audio_in_channels),
        "audio_encoder_hidden_states": latents.new_zeros(len(latents), 1, width),
        "audio_num_frames": 1,
        "isolate_modalities": True,
    }


def _no_control(config: Any, latents: Tensor) -> dict[str, Any]:
    return {"control_hidden_states": latents.new_zeros(len(latents), config.vace_in_channels, *latents.shape[2:])}


def _no_masks(config: Any, latents: Tensor) -> dict[str, Any]:
    """Cosmos reads where the picture is padded and, through one more input channel, which frames condition it."""
    if config.concat_padding_mask and not is_torchvision_available():
        raise InputError("Cosmos resizes its padding mask with torchvision: install the one that matches your torch")
    masks = {"padding_mask": latents.new_zeros(1, 1, *latents.shape[3:])}
    return masks | ({"condition_mask": latents[:, :1] * 0} if config.in_channels == latents.shape[1] + 1 else {})


_WAN = Host(
    diffusers.WanTransformer3DModel,
    start_from={"norm": "norm2"},
    fps=lambda config: 24 if config.out_channels == 48 else 16,  # Wan2.2-5B has latents and a rate of its own
    lora_targets=LORA_TARGETS,
    shape_keys=SHAPE_KEYS,
    pipelines=("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline"),
    norm_before_text="norm2",
    family=WAN,
    trained_frames=lambda config: 121 if config.out_channels == 48 else 81,
)
BUILT_IN = (
    _WAN,
    replace(_WAN, model=MEVWanTransformer3DModel, add_adapter=add_adapter, timeline_pipeline=MEVWanPipeline),
    replace(
        _WAN,
        model=diffusers.WanVACETransformer3DModel,
        arguments=_no_control,
        pipelines=("WanVACEPipeline",),
        leading_frames_with=("reference_images",),
        control_blocks="vace_blocks",
    ),
    replace(
        _WAN,
        model=diffusers.SkyReelsV2Transformer3DModel,
        fps=24,
        trained_frames=None,
        pipelines=("SkyReelsV2Pipeline", "SkyReelsV2ImageToVideoPipeline"),
    ),
    Host(
        diffusers.LTXVideoTransformer3DModel,
        latent_frames=_ltx_frames,
        fps=25,
        layout="tokens",
        arguments=lambda config, latents: {"rope_interpolation_scale": (8 / 25, 32, 32)},  # as its pipelines
        pipelines=("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline"),
        leading_frames_with=("conditions", "frame_index"),
    ),
    Host(
        diffusers.LTX2VideoTransformer3DModel,
        fps=24,
        lora_targets=(  # the video's layers alone
            *(f"attn{n}.{name}" for n in (1, 2) for name in ("to_q", "to_k", "to_v", "to_out.0")),
            *("ff.net.0.proj", "ff.net.2"),
        ),
        layout="tokens",
        arguments=_no_sound,
        pipelines=("LTX2Pipeline", "LTX2ImageToVideoPipeline"),
        after_encoder=lambda pipe, text, mask: pipe.connectors(text, mask, pipe.tokenizer.padding_side)[0],
    ),
    Host(diffusers.SanaVideoTransformer3DModel, fps=16, pipelines=("SanaVideoPipeline", "SanaImageToVideoPipeline")),
    Host(
        diffusers.CosmosTransformer3DModel,
        fps=16,
        flow="unit",
        arguments=_no_masks,
        pipelines=(
            "CosmosTextToWorldPipeline",
            "CosmosVideoToWorldPipeline",
            "Cosmos2VideoToWorldPipeline",
            "Cosmos2_5_PredictBasePipeline",
        ),
    ),
    Host(
        diffusers.CogVideoXTransformer3DModel,
        text_projection="patch_embed.text_proj",
        start_from={"norm": "norm1.norm"},
        fps=lambda config: 16 if config.patch_size_t else 8,  # 1.5 has patches in time
        latents_decoded_together=2,
        layout="BFCHW",
        flow=None,
        pipelines=tuple(f"CogVideoX{task}Pipeline" for task in ("", "ImageToVideo", "VideoToVideo", "FunControl")),
    ),
    Host(
        diffusers.HunyuanVideoTransformer3DModel,
        text_projection="context_embedder.proj_in",
        fps=24,
        pipelines=("HunyuanVideoPipeline",),
    ),
    Host(
        diffusers.MochiTransformer3DModel,
        text_projection="time_embed.caption_proj",
        fps=30,
        flow="reversed",
        pipelines=("MochiPipeline",),
    ),
)

_HOSTS = {host.model: host for host in BUILT_IN}


def register_host(host: Host) -> None:
    """The description is tried on a tiny input when it is first used."""
    if not (isinstance(host.model, type) and issubclass(host.model, nn.Module)):
        raise InputError("Host.model must be a transformer's class")
    _HOSTS[host.model] = host


def host_of(transformer: nn.Module) -> Host:
    kinds = type(unwrap_module(transformer)).__mro__
    if (host := next((_HOSTS[kind] for kind in kinds if kind in _HOSTS), None)) is None:
        known = ", ".join(kind.__name__ for kind in _HOSTS)
        raise InputError(f"{kinds[0].__name__} is not a known transformer ({known}); register_host adds another")
    return host


def transformers_of(holder: Any, unwrap: bool = True) -> list[Any]:
    """A transformer itself, or those of a pipeline: Wan2.2's have two. `unwrap` takes off torch.compile's wrapper."""
    found = [holder] if isinstance(holder, nn.Module) else [getattr(holder, name, None) for name in EXPERTS]
    if all(model is None for model in found):
        raise InputError(f"a {type(holder).__name__} is neither a transformer nor a pipeline that has one")
    return [unwrap_module(model) if unwrap else model for model in found if model is not None]


def frames_a_patch(transformer: Any) -> int:
    """How many latent frames one token spans."""
    size = transformer.config.get("patch_size")
    return size[0] if isinstance(size, list | tuple) and len(size) == 3 else transformer.config.get("patch_size_t") or 1


def _patches(model: Any, latents: Tensor) -> dict[str, int]:
    size, (height, width) = model.config.get("patch_size", 1), latents.shape[3:]
    return {"t": frames_a_patch(model), "y": size, "x": size, "h": height // size, "w": width // size}
