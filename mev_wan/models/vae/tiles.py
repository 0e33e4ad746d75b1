"""Overlapping tiles that fade into each other, laid out as diffusers' Wan VAE lays them out."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor


def in_tiles(run: Callable[[Tensor, Any], Tensor], x: Tensor, vae: Any, tiled: bool, unit: int = 1) -> Tensor:
    """`run(tile, its place)` over x [B,C,T,H,W], each of whose pixels spans `unit` of those in the VAE's settings."""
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
