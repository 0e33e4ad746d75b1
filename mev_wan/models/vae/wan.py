"""Encoding and decoding with Wan's VAE. Its own `encode` and `decode` keep state on the module, so they go unused."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from diffusers.utils.accelerate_utils import apply_forward_hook
from diffusers.utils.torch_utils import get_module_execution_device
from torch import Tensor

from mev_wan.models.vae.decoder import PIECE, Decoder, latent_statistics, to_pixels, wants_float16
from mev_wan.models.vae.layers import Coder, is_plain

TILED_PIECE = 8  # latent frames: more, since after each piece every tile's history travels to RAM and back
LEAST_PSNR = 45.0  # dB against float32, for decoding in float16
PROBE_SIZE = 16  # latent pixels a side


@torch.no_grad()
def encode_frames(vae: AutoencoderKLWan, frames: np.ndarray) -> Tensor:
    """The posterior's mode for uint8 [B,4n+1,H,W,3], normalised by the VAE's own statistics: float32 [B,C,n+1,h,w]."""
    stride = vae.config.scale_factor_temporal
    if frames.shape[1] % stride != 1:
        raise ValueError(f"the VAE takes {stride}n+1 frames, not {frames.shape[1]}")
    _onload(vae)
    pixels = patchify(to_pixels(frames, get_module_execution_device(vae)).to(vae.dtype), vae.config.patch_size or 1)
    coder, starts = Coder(vae.encoder, vae.dtype), list(range(1, frames.shape[1], stride))
    hidden = _in_tiles(lambda tile, _: coder(tile.tensor_split(starts, 2), {}), pixels, vae, vae.use_tiling)
    mean, std = latent_statistics(vae, hidden.device)
    return ((vae.quant_conv(hidden).chunk(2, 1)[0].float() - mean) / std).contiguous()


class WanDecoder(Decoder):
    """The VAE's own decoder. `dtype` replaces `decoding_dtype`'s choice."""

    def __init__(self, vae: AutoencoderKLWan, tiled: bool = False, dtype: torch.dtype | None = None) -> None:
        self.vae, self.tiled, self.dtype = vae, tiled, dtype

    def _decode(self, latents: Tensor) -> Iterator[Tensor]:
        vae = self.vae
        if self.on_cpu:
            vae = type(vae).from_config(vae.config).eval()
            vae.load_state_dict(self.vae.state_dict())
        latents = latents.to(get_module_execution_device(vae))
        coder = Coder(vae.decoder, self.dtype or decoding_dtype(vae, latents))
        mean, std = latent_statistics(vae, latents.device)
        histories: dict[Any, dict[Any, Any]] = {}

        def decode(tile: Tensor, place: Any) -> Tensor:
            history = _moved(histories.pop(place, {}), tile.device)
            pixels = coder(tile.split(1, 2), history)
            # Tiles and slices are for small cards, so only the one at work keeps its history there.
            histories[place] = history if tile.shape == piece.shape else _moved(history, "cpu")
            return pixels

        for piece in latents.split(TILED_PIECE if self.tiled else PIECE, 2):
            _onload(vae)  # another call may have sent it back since the last piece
            hidden = vae.post_quant_conv((piece * std + mean).to(vae.dtype))
            pixels = _in_tiles(decode, hidden, self.vae, self.tiled, vae.config.scale_factor_spatial)
            yield unpatchify(pixels, vae.config.patch_size or 1)


@torch.no_grad()
def decoding_dtype(vae: AutoencoderKLWan, latents: Tensor) -> torch.dtype:
    """float16 on a GPU, if the middle of this video's first frames loses little by it. Otherwise the VAE's own.

    The error depends on the weights, so it is measured each time, against the portable path, on the latents' device.
    """
    if not (wants_float16(latents.device) and vae.dtype == torch.float32 and is_plain(vae.decoder)):
        return vae.dtype
    top, left = (max(size - PROBE_SIZE, 0) // 2 for size in latents.shape[-2:])
    probe = latents[:, :, :2, top : top + PROBE_SIZE, left : left + PROBE_SIZE]
    mean, std = latent_statistics(vae, latents.device)
    _onload(vae)
    chunks = vae.post_quant_conv((probe * std + mean).float()).split(1, 2)
    exact, rounded = Coder(vae.decoder, vae.dtype, "torch")(chunks, {}), Coder(vae.decoder, torch.float16)(chunks, {})
    worst_psnr = 10 * torch.log10(2**2 / (rounded - exact).square().flatten(1).mean(1).max())  # NaN after an overflow
    return torch.float16 if worst_psnr >= LEAST_PSNR + 2 else vae.dtype  # a margin, as the probe is small


def _in_tiles(run: Callable[[Tensor, Any], Tensor], x: Tensor, vae: Any, tiled: bool, unit: int = 1) -> Tensor:
    """`run(tile, its place)` over x [B,C,T,H,W], in diffusers' overlapping tiles. A pixel of x spans `unit` pixels."""
    height, width = vae.tile_sample_min_height // unit, vae.tile_sample_min_width // unit
    down, across = vae.tile_sample_stride_height // unit, vae.tile_sample_stride_width // unit
    if not tiled or (x.shape[-2] <= height and x.shape[-1] <= width):
        height, width = down, across = x.shape[-2:]
    tops, lefts, tiles = range(0, x.shape[-2], down), range(0, x.shape[-1], across), {}
    for top, left in product(tops, lefts):
        videos = x[..., top : top + height, left : left + width].split(1 if vae.use_slicing else len(x))
        tiles[top, left] = tile = torch.cat([run(video, (top, left, index)) for index, video in enumerate(videos)])
        scale = tile.shape[-1] / videos[0].shape[-1]
        if top:
            _fade_in(tile.mT, tiles[top - down, left].mT, int((height - down) * scale))
        if left:
            _fade_in(tile, tiles[top, left - across], int((width - across) * scale))
    rows = [[tiles[top, left][..., : int(down * scale), : int(across * scale)] for left in lefts] for top in tops]
    return torch.cat([torch.cat(row, -1) for row in rows], -2) if len(tiles) > 1 else tile


def _fade_in(tile: Tensor, before: Tensor, overlap: int) -> None:
    overlap = min(overlap, tile.shape[-1], before.shape[-1])
    share = 1 - torch.arange(overlap, dtype=tile.dtype, device=tile.device) / overlap
    tile[..., :overlap].lerp_(before[..., before.shape[-1] - overlap :], share)


@apply_forward_hook
def _onload(vae: AutoencoderKLWan) -> None:
    """The decorator brings a VAE under model offload to its device."""


def _moved(history: dict[Any, Any], device: torch.device | str) -> dict[Any, Any]:
    return {key: entry.to(device) if isinstance(entry, Tensor) else entry for key, entry in history.items()}
