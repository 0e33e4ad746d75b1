"""Between frames and the latents that Wan's transformer works on."""

import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.utils.torch_utils import get_module_execution_device
from einops import rearrange
from torch import Tensor

from mev_wan.errors import DivergenceError
from mev_wan.runtime import is_out_of_memory

PIECE = 8  # latent frames decoded at a time

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


def to_pixels(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """uint8 [B,T,H,W,3] as the VAE takes it: float [B,3,T,H,W] in [−1, 1]."""
    return rearrange(torch.from_numpy(frames).to(device), "b t h w c -> b c t h w") / 127.5 - 1


@torch.no_grad()
def encode_frames(vae: AutoencoderKLWan, frames: np.ndarray) -> Tensor:
    """The posterior's mode for uint8 [B,4n+1,H,W,3], normalised by the VAE's own statistics: float32 [B,C,n+1,h,w]."""
    stride = vae.config.scale_factor_temporal
    if frames.shape[1] % stride != 1:  # the VAE would drop the remainder in silence
        raise ValueError(f"the VAE takes {stride}n+1 frames, not {frames.shape[1]}")
    mode = vae.encode(to_pixels(frames, vae.device).to(vae.dtype)).latent_dist.mode().float()
    mean, std = _statistics(vae, mode.device)
    return (mode - mean) / std


@torch.no_grad()
def decode_pixels(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Normalised latents as pixels [B,3,T,H,W] in [−1, 1]."""
    latents = latents.to(get_module_execution_device(vae))  # an offloaded VAE waits elsewhere
    mean, std = _statistics(vae, latents.device)
    pixels = vae.decode((latents * std + mean).to(vae.dtype)).sample
    if not pixels.isfinite().all():
        raise DivergenceError("sampling gave values that are not finite; try a lower guidance scale, or float32")
    return pixels


def decode_latents(vae: AutoencoderKLWan, latents: Tensor) -> np.ndarray:
    """The inverse of `encode_frames`."""
    pixels = decode_pixels(vae, latents).float()
    return rearrange((pixels + 1) * 127.5, "b c t h w -> b t h w c").round().byte().cpu().numpy()


def decode_within_memory(vae: AutoencoderKLWan, decode: Callable[[AutoencoderKLWan], Result]) -> Result:
    """`decode(vae)`. If memory runs out it is tried again in tiles, then on the CPU, so no denoising is lost."""
    was_tiled = vae.use_tiling
    try:
        for retry in ("on the CPU",) if was_tiled else ("in tiles", "on the CPU"):
            try:
                return decode(vae)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            logger.warning("The decoder ran out of memory, and tries again %s", retry)
            vae.clear_cache()
            gc.collect()
            torch.cuda.empty_cache()
            vae.enable_tiling()
        on_cpu = type(vae).from_config(vae.config)
        on_cpu.load_state_dict(vae.state_dict())
        on_cpu.enable_tiling()
        return decode(on_cpu.eval())
    finally:
        vae.use_tiling = was_tiled


def decode_in_pieces(vae: AutoencoderKLWan, latents: Tensor) -> Iterator[np.ndarray]:
    """`decode_latents`' frames, some at a time, in memory that does not grow with the length."""
    history = _History()
    for piece in latents.split(PIECE, 2):
        with vae.decoder.register_forward_pre_hook(history.resume, with_kwargs=True):
            frames = decode_latents(vae, piece)
        history.next_piece()
        yield frames


class _History:
    """The decoder's causal caches, one for each tile, which stock's `decode` would start afresh at each call."""

    def __init__(self) -> None:
        self.earlier: list[list[Any]] = []
        self.current: list[list[Any]] = []

    def resume(self, decoder: torch.nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
        if not kwargs.get("first_chunk"):
            return None
        if self.current:  # tiling is for small cards, so only the tile at work keeps its cache there
            self.current[-1] = _moved(self.current[-1], torch.device("cpu"))
        self.current.append(kwargs["feat_cache"])
        if not self.earlier:
            return None
        kwargs["feat_cache"][:] = _moved(self.earlier.pop(0), args[0].device)
        return args, kwargs | {"first_chunk": False}

    def next_piece(self) -> None:
        self.earlier, self.current = self.current, []


def _moved(cache: list[Any], device: torch.device) -> list[Any]:
    return [entry.to(device) if isinstance(entry, Tensor) else entry for entry in cache]


def _statistics(vae: AutoencoderKLWan, device: torch.device) -> Tensor:
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device)[..., None, None, None]
