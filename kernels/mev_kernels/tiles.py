"""Tile sizes that `mev-wan bench tune` kept for this machine, for any op's kernels."""

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

FORMAT_VERSION = 2  # 1 always held the same three kernels, and 2 holds any

logger = logging.getLogger(__name__)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int = 1
    registers: int = 255  # for each thread, on NVIDIA: without a limit, ptxas may spill to use fewer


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
def tuned_tiles(architecture: str, dtype: torch.dtype, head_dim: int) -> dict[str, Tile]:
    """By the kernel's name. A rewritten kernel takes a new name, so that it gets no tile tuned for the old one.

    The file only saves time, so a damaged one gets a warning and does not stop a run.
    """
    try:
        tuned = read_tiles(path) if (path := tiles_file()) else {}
    except (OSError, RuntimeError, ValueError) as error:  # RuntimeError: a container's user may have no home
        logger.warning("Using the built-in tiles. %s", error)
        tuned = {}
    return tuned.get(tuning_key(architecture, dtype, head_dim), {})


def read_tiles(path: Path) -> dict[str, dict[str, Tile]]:
    """The tuned tiles by `tuning_key`, then by kernel; none if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) in (1, FORMAT_VERSION):
            return {key: {name: _tile(row[name]) for name in row} for key, row in content["tiles"].items()}
    except FileNotFoundError:
        return {}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{path}: not a file of tuned tiles; delete it, and run `mev-wan bench tune`") from None
    raise ValueError(f"{path}: this mev-wan cannot read format {version!r}; upgrade it")


def _tile(sizes: Any) -> Tile:
    tile, blocks = Tile(**sizes), (16, 32, 64, 128, 256)
    allowed = blocks, blocks, (1, 2, 4, 8, 16), range(1, 9), range(32, 256)
    if not all(type(size) is int and size in choices for size, choices in zip(tile, allowed, strict=True)):
        raise ValueError(f"{tile} cannot be launched")
    return tile
