"""Between frames and the latents that Wan's transformer works on. Nothing here changes the VAE, which threads share."""

from pathlib import Path

import numpy as np
from diffusers import AutoencoderKLWan
from torch import Tensor

from mev_wan.models.vae.decoder import Decoder, to_frames, to_pixels
from mev_wan.models.vae.tiny import TinyDecoder
from mev_wan.models.vae.wan import WanDecoder, encode_frames


def choose_decoder(vae: AutoencoderKLWan, tiled: bool = False, file: str | Path | None = None) -> Decoder:
    """The decoder for one call: the tiny one in `file`, or else the VAE's, in tiles if `tiled` or the VAE asks."""
    return WanDecoder(vae, tiled or vae.use_tiling) if file is None else TinyDecoder(vae, Path(file))


def decode_latents(vae: AutoencoderKLWan, latents: Tensor) -> np.ndarray:
    """The inverse of `encode_frames`."""
    return np.concatenate([to_frames(pixels) for pixels in choose_decoder(vae).pieces(latents)], 1)
