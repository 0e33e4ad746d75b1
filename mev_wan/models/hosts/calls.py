"""The arguments of a host's own `forward`, from latents in one layout for all."""

from inspect import signature
from typing import Any

from einops import rearrange
from torch import Tensor

from mev_wan.models.hosts.descriptions import Host, frames_a_patch

_VIDEO, _TOKENS = "b c (f t) (h y) (w x)", "b (f h w) (c t y x)"


def stock_arguments(
    model: Any, host: Host, latents: Tensor, timestep: Tensor, text: Tensor, text_mask: Tensor | None
) -> dict[str, Any]:
    """For latents [B,C,F,H,W]. If the host accepts no text mask, the padding is zeroed, as in its pipeline."""
    accepted = signature(type(model).forward).parameters
    arguments: dict[str, Any] = {"hidden_states": latents, "timestep": timestep, "encoder_hidden_states": text}
    if host.layout == "BFCHW":
        arguments["hidden_states"] = latents.transpose(1, 2)
    elif host.layout == "tokens":
        arguments["hidden_states"] = rearrange(latents, f"{_VIDEO} -> {_TOKENS}", **_patches(model, latents))
        arguments |= zip(("num_frames", "height", "width"), latents.shape[2:], strict=True)
    if "encoder_attention_mask" in accepted:
        arguments["encoder_attention_mask"] = text.new_ones(text.shape[:2]).bool() if text_mask is None else text_mask
    elif text_mask is not None:
        arguments["encoder_hidden_states"] = text * text_mask[..., None].bool()
    if "sigma" in accepted:  # LTX-2's name for each video's timestep
        arguments["sigma"] = timestep
    if model.config.get("guidance_embeds"):  # a distilled model: a guidance scale of 1, in its units
        arguments["guidance"] = timestep.new_full((len(latents),), 1000)
    return arguments | (host.arguments(model.config, latents) if host.arguments else {}) | {"return_dict": False}


def as_latents(model: Any, host: Host, output: Tensor, latents: Tensor) -> Tensor:
    """The model's output in the layout of `latents`."""
    if host.layout == "tokens":
        return rearrange(output, f"{_TOKENS} -> {_VIDEO}", **_patches(model, latents))
    return output.transpose(1, 2) if host.layout == "BFCHW" else output


def _patches(model: Any, latents: Tensor) -> dict[str, int]:
    size, (height, width) = model.config.get("patch_size", 1), latents.shape[3:]
    return {"t": frames_a_patch(model), "y": size, "x": size, "h": height // size, "w": width // size}
