"""A style LoRA on one event. A token's update is scaled by the share of its frame that the event holds."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor
from torch.nn.functional import linear

from mev_wan.errors import InputError, located
from mev_wan.models.adapters.lora import ON_TEXT
from mev_wan.models.adapters.styles import fit_style, read_style
from mev_wan.models.request import Request
from mev_wan.models.wan.attention import FusedSelfAttnProcessor
from mev_wan.models.wan.context_parallel import Shard
from mev_wan.timeline import Timeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)  # not a tuple, in which offload's hooks would find the layer and move it
class ScaledByFrame:
    """A linear layer, plus a LoRA's update times its strength for each token. Several LoRAs nest."""

    layer: Callable[[Tensor], Tensor]
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    bias: Tensor | None  # a difference to the layer's
    strength: Tensor  # [B,N,1]

    def __call__(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        low = linear(x.to(y.dtype), self.down.to(y.dtype)) * self.strength.to(y.dtype)
        y = y.flatten(0, 1).addmm_(low.flatten(0, 1), self.up.to(y.dtype).T).view(y.shape)
        return y if self.bias is None else y.addcmul_(self.strength, self.bias)


class EventLoras:
    """The LoRAs on the events of a request's timelines, each of which makes `copies` videos."""

    def __init__(self, model: Any, request: Request, copies: int) -> None:
        self.loras, seconds = request.loras, request.settings.sampling.num_frames / request.settings.sampling.fps
        self.timelines = [timeline.scaled_to(seconds) for timeline in request.timelines for _ in range(copies)]
        self.factors = {path: _on_tokens(model, path) for path in {lora.path: None for lora in self.loras.values()}}

    def add(self, model: Any, linears: list[dict[str, Any]], times: list[np.ndarray], latents: Tensor) -> None:
        """Wrap the layers in `linears`, which has a dict for each block and then the model's own.

        `times` are the seconds of the pixel frames that each latent frame holds.
        """
        processors = {(type(block.attn1.processor), type(block.attn2.processor)) for block in model.all_blocks}
        if self.loras and processors != {(FusedSelfAttnProcessor, WanAttnProcessor)}:
            raise InputError("a LoRA on an event needs the transformer's own attention processors")
        tokens_per_frame = latents[0, 0, 0].numel() // math.prod(model.config.patch_size)
        device, tokens = latents.device, len(times) * tokens_per_frame
        for text, lora in self.loras.items():
            shares = torch.tensor([[_share(timeline, text, held) for held in times] for timeline in self.timelines])
            if not shares.any():
                continue
            strength = (lora.scale * shares).repeat_interleave(tokens_per_frame, 1)[..., None]
            if model.context_group is not None:
                strength = Shard.of(model.context_group, tokens, len(times)).cut(strength)
            for name, factors in self.factors[lora.path].items():
                kind, block, layer = name.split(".", 2) if "blocks." in name else ("", -1, name)
                own = linears[int(block) + len(model.blocks) * (kind == "vace_blocks")]
                moved: Any = (None if x is None else x.to(device, model.dtype) for x in (*factors, strength))
                own[layer] = ScaledByFrame(own.get(layer) or model.get_submodule(name), *moved)


def _share(timeline: Timeline, lora: str, times: np.ndarray) -> float:
    spans = np.array([(event.start, event.end) for event in timeline.events if event.lora == lora]).reshape(-1, 2, 1)
    return float(((spans[:, 0] <= times) & (times < spans[:, 1])).any(0).mean())


def _on_tokens(model: Any, path: str) -> dict[str, tuple[Any, ...]]:
    """A file's down, up and bias for the linear layers that act on the video's tokens. Other layers have no frames."""
    with located(path):
        style = fit_style(model, *read_style(Path(path)))
        parts = {name.removeprefix("transformer."): tensor for name, tensor in style.factors.items()} | style.offsets
        if other := next((name for name in parts if "lokr" in name or "magnitude" in name), None):
            raise InputError(f"an event takes a plain LoRA, and {other} belongs to a LoKr or a DoRA")
        found = {}
        for name in [name.removesuffix(".lora_A.weight") for name in parts if name.endswith(".lora_A.weight")]:
            if (name == "proj_out" or "blocks." in name) and not name.endswith(ON_TEXT):
                down, up = parts.pop(f"{name}.lora_A.weight"), parts.pop(f"{name}.lora_B.weight")
                found[name] = down, up, parts.pop(f"{name}.bias", None)
        if not any(up.any() for _, up, _ in found.values()):
            raise InputError("none of it acts on the video's tokens, so it can only be a LoRA for the whole video")
    if parts:
        kinds = "the text, the timestep or a norm, which an event's frames do not have to themselves"
        logger.warning("%s: %d tensors, such as %s, are skipped: they act on %s", path, len(parts), min(parts), kinds)
    return found
