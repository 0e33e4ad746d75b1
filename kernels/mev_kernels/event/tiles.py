"""Tile sizes for each architecture. sm_90's half-precision ones were timed; the rest were chosen not to spill."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int = 1
    registers: int = 255  # for each thread, on NVIDIA: without a limit, ptxas may spill to use fewer


class Tiles(NamedTuple):
    forward: Tile
    query_grad: Tile
    key_grad: Tile


# Blocks of 32 keys waste little on captions of 20 to 80 tokens. Most tiles leave registers for a second
# program on a processor, so that one's loads overlap the other's products.
_CDNA = Tiles(Tile(128, 32, 4), Tile(64, 32, 4), Tile(32, 64, 8))
_HALF = {
    "gfx90a": _CDNA,
    "gfx942": _CDNA,  # the same registers and LDS
    "sm_80": Tiles(Tile(64, 32, 4), Tile(32, 32, 4), Tile(32, 32, 4, stages=2)),
    "sm_90": Tiles(Tile(128, 32, 4), Tile(64, 32, 4, registers=168), Tile(32, 64, 4, stages=3)),
}
_DEFAULT = Tiles(Tile(64, 16, 4), Tile(32, 16, 4), Tile(16, 32, 4))
_FLOAT32 = Tiles(Tile(32, 16, 4), Tile(16, 16, 8), Tile(16, 16, 4))  # IEEE products hold their operands in registers


def tiles_for(architecture: str, dtype: torch.dtype) -> Tiles:
    return _FLOAT32 if dtype == torch.float32 else _HALF.get(architecture, _DEFAULT)
