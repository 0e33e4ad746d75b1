"""What every kind of decoder shares: it yields checked pieces, and goes on when memory runs out."""

import gc
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mev_wan.errors import DivergenceError
from mev_wan.runtime import is_out_of_memory

PIECE = 3  # latent frames at a time: few, so that a file can be written while the rest are decoded

logger = logging.getLogger(__name__)


class Decoder(ABC):
    """Serves one call, since it remembers how it had to save memory or gain range."""

    can_tile, tiled, on_cpu = True, False, False
    dtype: torch.dtype | None = None  # None leaves the choice to `_decode`

    @torch.inference_mode(False)  # histories are written in place, whichever thread asks for the next piece
    @torch.no_grad()
    def pieces(self, latents: Tensor) -> Iterator[Tensor]:
        """Normalised latents [B,C,F,h,w] as pixels [B,3,t,H,W] in [−1, 1], a few frames at a time in flat memory."""
        if not latents.isfinite().all():
            raise DivergenceError("sampling gave values that are not finite; try a lower guidance scale, or float32")
        yielded = 0
        while True:
            try:
                decoded = 0  # each attempt starts at the first frame, on which all the others depend
                for pixels in self._decode(latents):
                    if not pixels.isfinite().all():  # clamping would hide an overflow
                        break
                    if (decoded := decoded + pixels.shape[2]) > yielded:
                        yield pixels[:, :, yielded - decoded :].clamp_(-1, 1)
                        yielded = decoded
                else:
                    return
                if self.dtype == torch.float32:
                    raise DivergenceError("the decoder gave values that are not finite, even in float32")
                logger.warning("The decoder overflowed: going on in float32")
                self.dtype = torch.float32
            except (MemoryError, RuntimeError) as error:
                if self.on_cpu or not is_out_of_memory(error):
                    raise
                self.tiled, self.on_cpu = self.can_tile, self.tiled or not self.can_tile
                logger.warning("The decoder is out of memory: going on %s", "on the CPU" if self.on_cpu else "in tiles")
            gc.collect()
            torch.cuda.empty_cache()

    @abstractmethod
    def _decode(self, latents: Tensor) -> Iterator[Tensor]:
        """The pieces from the video's start, unclamped, as `tiled`, `on_cpu` and `dtype` ask."""


def wants_float16(device: torch.device) -> bool:
    """float16 has the mantissa of the TF32 in which GPUs convolve float32. MEV_EXACT_DECODER=1 refuses it."""
    return device.type == "cuda" and os.environ.get("MEV_EXACT_DECODER") != "1"


def latent_statistics(vae: Any, device: torch.device) -> Tensor:
    """The mean and the standard deviation that normalise the VAE's latents."""
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=device)[..., None, None, None]


def to_frames(pixels: Tensor) -> np.ndarray:
    """Pixels [B,3,T,H,W] in [−1, 1] as uint8 [B,T,H,W,3]."""
    return (pixels.movedim(1, -1).float() + 1).mul_(127.5).round_().byte().contiguous().cpu().numpy()


def to_pixels(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """The inverse of `to_frames`."""
    return torch.from_numpy(frames).to(device).movedim(-1, 1) / 127.5 - 1
