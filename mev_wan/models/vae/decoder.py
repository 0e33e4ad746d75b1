"""What every kind of decoder shares: it yields checked pieces, and goes on when memory runs out."""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mev_wan.errors import DivergenceError
from mev_wan.runtime import is_out_of_memory

logger = logging.getLogger(__name__)


class Decoder(ABC):
    """Serves one call, since it remembers how it had to save memory."""

    tiled = on_cpu = False

    @torch.inference_mode(False)  # an offloaded VAE would be left with weights that only inference mode can use
    @torch.no_grad()
    def pieces(self, latents: Tensor) -> Iterator[Tensor]:
        """Normalised latents [B,C,F,h,w] as pixels [B,3,t,H,W] in [−1, 1], a few frames at a time in flat memory."""
        yielded = 0
        while True:
            try:
                for pixels in islice(self._decode(latents), yielded, None):  # frames depend on all before them
                    if not pixels.isfinite().all():
                        raise DivergenceError("sampling gave values that are not finite; try lower guidance or float32")
                    yield pixels.clamp_(-1, 1)
                    yielded += 1
                return
            except (MemoryError, RuntimeError) as error:
                if self.on_cpu or not is_out_of_memory(error):
                    raise
            self.tiled, self.on_cpu = True, self.tiled
            logger.warning("The decoder ran out of memory, and goes on %s", "on the CPU" if self.on_cpu else "in tiles")
            gc.collect()
            torch.cuda.empty_cache()

    def describe(self) -> dict[str, Any]:
        """What a video's record keeps. Ask after the last piece."""
        return {"vae_tiling": self.tiled}

    @abstractmethod
    def _decode(self, latents: Tensor) -> Iterator[Tensor]:
        """The pieces from the video's start, unclamped, as `tiled` and `on_cpu` ask."""


def to_frames(pixels: Tensor) -> np.ndarray:
    """Pixels [B,3,T,H,W] in [−1, 1] as uint8 [B,T,H,W,3]."""
    return (pixels.movedim(1, -1).float() + 1).mul_(127.5).round_().byte().contiguous().cpu().numpy()


def to_pixels(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """The inverse of `to_frames`."""
    return torch.from_numpy(frames).to(device).movedim(-1, 1) / 127.5 - 1
