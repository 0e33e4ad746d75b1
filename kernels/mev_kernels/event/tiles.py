"""Tile sizes: those that `mev-wan bench tune` kept for this machine, or else built-in ones for the architecture.

Of the built-in tiles, sm_90's half-precision ones were timed. The rest were chosen not to spill registers.
"""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

logger = logging.getLogger(__name__)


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


def built_in_tiles(architecture: str, dtype: torch.dtype) -> Tiles:
    return _FLOAT32 if dtype == torch.float32 else _HALF.get(architecture, _DEFAULT)


def tiles_file() -> Path | None:
    """Where tuned tiles are kept. MEV_KERNELS_TILES names another file, or, if it is empty, turns them off."""
    if (named := os.environ.get("MEV_KERNELS_TILES")) is not None:
        return Path(named) if named else None
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mev-wan", "tiles.json")


def tuning_key(architecture: str, dtype: torch.dtype, head_dim: int) -> str:
    """What a tuned result holds for. Under another Triton, the same tiles might not even fit on the card."""
    import triton

    return f"{architecture} {str(dtype).removeprefix('torch.')} head_dim={head_dim} triton={triton.__version__}"


@functools.cache
def tiles_for(architecture: str, dtype: torch.dtype, head_dim: int) -> Tiles:
    """The file only saves time, so a damaged one gets a warning and does not stop a run."""
    try:
        tuned = read_tiles(path) if (path := tiles_file()) else {}
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError: a container's user may have no home
        logger.warning("Using the built-in tiles. %s", error)
        tuned = {}
    return tuned.get(tuning_key(architecture, dtype, head_dim)) or built_in_tiles(architecture, dtype)


def read_tiles(path: Path) -> dict[str, Tiles]:
    """The tuned tiles by `tuning_key`; none if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == 1:
            return {key: Tiles(*(_tile(row[name]) for name in Tiles._fields)) for key, row in content["tiles"].items()}
    except FileNotFoundError:
        return {}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{path}: not a file of tuned tiles; delete it, and run `mev-wan bench tune`") from None
    raise ValueError(f"{path}: this mev-wan cannot read format {version!r}; upgrade it")


def _tile(sizes: Any) -> Tile:
    tile, blocks = Tile(**sizes), (16, 32, 64, 128, 256)
    allowed = blocks, blocks, (1, 2, 4, 8, 16), range(1, 9), range(32, 256)
    if not all(type(size) is int and size in choices for size, choices in zip(tile, allowed, strict=True)):
        raise ValueError(f"{tile} cannot be launched")
    return tile
