"""How much more memory this process can have."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# For cgroup v2 and v1: the controller's folder, its limit, and the key in memory.stat of what cannot be reclaimed.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def free_on_gpu(device: torch.device) -> int:
    """With what torch has reserved and can use again."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def free_ram() -> int:
    """RAM and swap, within the limits of a container, a SLURM job or `ulimit -v`."""
    room = min([psutil.virtual_memory().available, *cgroup_room()]) + psutil.swap_memory().free
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            room = min(room, limit - process.memory_info().vms)
    return max(0, room)


def cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """What is left under the limit of this process's cgroup, and of each one above it."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit_file, used_key = _CGROUPS[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # no such group in view, or a limit of "max"
                    statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield int((folder / limit_file).read_text()) - int(statistics[used_key])
