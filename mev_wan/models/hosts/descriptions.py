"""All that is particular to each host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from diffusers import CogVideoXTransformer3DModel, LTXVideoTransformer3DModel, WanTransformer3DModel
from diffusers.utils.torch_utils import unwrap_module
from torch import nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.branch import attention_sources


@dataclass(frozen=True)
class Host:
    """A diffusers transformer whose blocks return the video's tokens [B, F·P, D], frame-major, alone or first."""

    model: type
    text_projection: str  # the layer that takes the text encoder's tokens; captions go through it too
    start_from: Mapping[str, str]  # for a part of the branch, the block's layer that it copies; query and key at least
    latent_frames: Callable[[dict[str, Any]], int | None]  # from `forward`'s arguments, by name
    frame_stride: str  # the pipeline's attribute for the VAE's stride in time
    fps: Callable[[Any], float]  # from the transformer's config
    blocks: str = "transformer_blocks"
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    shape_keys: tuple[str, ...] = ("num_layers", "num_attention_heads", "attention_head_dim", "in_channels")
    latents_decoded_together: int = 1  # after the first latent frame, the VAE needs a multiple of this many

    @property
    def name(self) -> str:
        return self.model.__name__


LTX_VIDEO = Host(
    LTXVideoTransformer3DModel,
    text_projection="caption_projection",
    start_from=attention_sources("attn2"),
    latent_frames=lambda arguments: arguments.get("num_frames"),
    frame_stride="vae_temporal_compression_ratio",
    fps=lambda config: 25,
)
COGVIDEOX = Host(
    CogVideoXTransformer3DModel,
    text_projection="patch_embed.text_proj",
    start_from=attention_sources("attn1") | {"norm": "norm1.norm"},  # its one attention reads both text and video
    latent_frames=lambda arguments: arguments["hidden_states"].shape[1],
    frame_stride="vae_scale_factor_temporal",
    fps=lambda config: 16 if config.patch_size_t else 8,  # 1.5 has patches in time
    latents_decoded_together=2,
)

_HOSTS = {host.model: host for host in (LTX_VIDEO, COGVIDEOX)}


def register_host(host: Host) -> None:
    _HOSTS[host.model] = host


def host_of(transformer: nn.Module) -> Host:
    model = unwrap_module(transformer)
    if isinstance(model, WanTransformer3DModel):
        raise InputError("Wan has classes of its own: use MEVWanPipeline, or MEVWanTransformer3DModel.from_wan")
    for kind in type(model).__mro__:
        if kind in _HOSTS:
            return _HOSTS[kind]
    known = ", ".join(host.name for host in _HOSTS.values())
    raise InputError(f"{type(model).__name__} is not a known transformer ({known}); register_host adds another")


def frames_a_patch(transformer: Any) -> int:
    """How many latent frames one token spans."""
    return transformer.config.get("patch_size_t") or 1
