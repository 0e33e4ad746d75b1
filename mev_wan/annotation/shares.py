"""What falls to this process under torchrun or srun."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from mev_wan.runtime import Ranks

Item = TypeVar("Item")


def share(items: Mapping[str, Item]) -> dict[str, Item]:
    return dict(ranks.share(list(items.items())) if (ranks := _ranks()) else items.items())


def own_device(name: str | None) -> str | None:
    return ranks.device(name) if (ranks := _ranks()) else name


def _ranks() -> "Ranks | None":
    if os.environ.keys().isdisjoint(("RANK", "SLURM_PROCID")):
        return None  # without importing torch
    from mev_wan.runtime import Ranks

    return Ranks.from_environment()
