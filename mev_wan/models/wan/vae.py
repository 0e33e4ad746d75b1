"""Between frames and the latents that Wan's transformer works on."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.utils.torch_utils import get_module_execution_device
from einops import rearrange
from torch import Tensor, nn

from mev_wan.errors import DivergenceError
from mev_wan.models.wan.vae_layers import FastCoder, is_plain
from mev_wan.runtime import is_out_of_memory, working_dtype

PIECE = 8  # latent frames decoded at a time
LEAST_PSNR = 45.0  # dB against float32, for decoding in bfloat16
PROBE_MARGIN = 2.0  # dB, since the probe is a small part of the video
PROBE_SIZE = 16  # latent pixels a side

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
    with _using(vae, "encoder", _faster(vae.encoder, vae.dtype)):
        pixels = to_pixels(frames, get_module_execution_device(vae))  # an offloaded VAE waits elsewhere
        mode = vae.encode(pixels.to(vae.dtype)).latent_dist.mode().float()
    mean, std = _statistics(vae, mode.device)
    return ((mode - mean) / std).contiguous()


def decode_pixels(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Normalised latents as pixels [B,3,T,H,W] in [−1, 1]."""
    return _decode(vae, _faster(vae.decoder, decoding_dtype(vae, latents)), latents)


def decode_latents(vae: AutoencoderKLWan, latents: Tensor) -> np.ndarray:
    """The inverse of `encode_frames`."""
    return _to_frames(decode_pixels(vae, latents))


def decoding_dtype(vae: AutoencoderKLWan, latents: Tensor) -> torch.dtype:
    """bfloat16 on a GPU, if the middle of this video's first frames loses little by it. Otherwise the VAE's own.

    The error depends on the weights, so it is measured each time. MEV_EXACT_DECODER=1 keeps the VAE's own dtype.
    """
    half = working_dtype(torch.device(get_module_execution_device(vae))) == torch.bfloat16
    wanted = half and vae.dtype == torch.float32 and os.environ.get("MEV_EXACT_DECODER") != "1"
    if not (wanted and is_plain(vae.decoder)):
        return vae.dtype
    top, left = (max(size - PROBE_SIZE, 0) // 2 for size in latents.shape[-2:])
    probe = latents[:, :, :2, top : top + PROBE_SIZE, left : left + PROBE_SIZE]
    exact, rounded = (_decode(vae, FastCoder(vae.decoder, dtype), probe) for dtype in (vae.dtype, torch.bfloat16))
    return torch.bfloat16 if psnr(rounded, exact) >= LEAST_PSNR + PROBE_MARGIN else vae.dtype


def psnr(pixels: Tensor, expected: Tensor) -> float:
    """In dB, for the worst video of a batch in [−1, 1]."""
    return float(10 * torch.log10(2**2 / (pixels - expected).square().flatten(1).mean(1).max()))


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


def decode_in_pieces(vae: AutoencoderKLWan, latents: Tensor, dtype: torch.dtype | None = None) -> Iterator[np.ndarray]:
    """`decode_latents`' frames, some at a time, in memory that does not grow with the length.

    `dtype` replaces `decoding_dtype`'s choice.
    """
    history, decoder = _History(), _faster(vae.decoder, dtype or decoding_dtype(vae, latents))
    for piece in latents.split(PIECE, 2):
        with decoder.register_forward_pre_hook(history.resume, with_kwargs=True):
            frames = _to_frames(_decode(vae, decoder, piece))
        history.next_piece()
        yield frames


def _faster(coder: nn.Module, dtype: torch.dtype) -> nn.Module:
    return FastCoder(coder, dtype) if is_plain(coder) else coder


@contextmanager
def _using(vae: AutoencoderKLWan, part: str, coder: nn.Module) -> Iterator[None]:
    """Swap the encoder or decoder for one call, so that diffusers still does the tiling, slicing and offloading."""
    own = getattr(vae, part)
    setattr(vae, part, coder)
    try:
        yield
    finally:
        setattr(vae, part, own)


@torch.no_grad()
def _decode(vae: AutoencoderKLWan, decoder: nn.Module, latents: Tensor) -> Tensor:
    latents = latents.to(get_module_execution_device(vae))  # an offloaded VAE waits elsewhere
    mean, std = _statistics(vae, latents.device)
    with _using(vae, "decoder", decoder):
        pixels = vae.decode((latents * std + mean).to(vae.dtype)).sample
    if not pixels.isfinite().all():
        raise DivergenceError("sampling gave values that are not finite; try a lower guidance scale, or float32")
    return pixels


def _to_frames(pixels: Tensor) -> np.ndarray:
    return rearrange((pixels.float() + 1) * 127.5, "b c t h w -> b t h w c").round().byte().cpu().numpy()


class _History:
    """The decoder's causal caches, one for each tile, which stock's `decode` would start afresh at each call."""

    def __init__(self) -> None:
        self.earlier: list[list[Any]] = []
        self.current: list[list[Any]] = []

    def resume(self, decoder: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> Any:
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
