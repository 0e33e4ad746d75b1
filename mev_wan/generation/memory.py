"""Fitting a model in memory: choosing the offload, and refusing a request that cannot fit."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from mev_wan.errors import InputError
from mev_wan.files.stored import open_tensors
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import Sampling
from mev_wan.runtime import is_out_of_memory

# `activation_bytes` is a lower bound. The choice of offload allows this many times it, and a reserve for the allocator.
HEADROOM = 2.5
RESERVE = 1 << 30
DECODER_BYTES_PER_PIXEL = 240  # of a frame, for each of `base_dim`'s channels: 8.5 GiB at 480×832, seen on an H200
# For cgroup v2 and v1: the controller's folder, its limit, and the key in memory.stat of what cannot be reclaimed.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def choose_offload(model: ModelFolder, largest: Sampling, dtype: torch.dtype, free: int, extra: int = 0) -> str:
    """The fastest offload that leaves a card with `free` bytes room to work. `extra` is for adapters' weights.

    Only the first needs room to decode whole frames, since a decode that runs out is tried again in tiles.
    """
    text, first, second = (
        weight_bytes(model, part, dtype) for part in ("text_encoder", "transformer", "transformer_2")
    )
    free -= sum(weight_bytes(model, part, torch.float32) for part in ("vae", "image_encoder")) + extra + RESERVE
    denoising = HEADROOM * activation_bytes(model, largest, dtype)
    vae = model.config("vae")
    channels = (vae.get("decoder_base_dim") or vae.get("base_dim", 96)) / (vae.get("patch_size") or 1) ** 2
    decoding = DECODER_BYTES_PER_PIXEL * channels * largest.height * largest.width
    needs = {
        "none": text + first + second + max(denoising, decoding),
        "text": first + second + denoising,
        "model": max(text, first + denoising),
    }
    return next((mode for mode, need in needs.items() if need <= free), "group")


def check_memory(
    model: ModelFolder, settings: Sampling, dtype: torch.dtype, device: torch.device, resident: Sequence[str] = ()
) -> None:
    """Refuse only what cannot fit, from the files' headers. On their way to a GPU, `resident` parts skip the RAM."""
    parts = {"text_encoder", "transformer", "transformer_2"}.difference(resident if device.type == "cuda" else ())
    loading, ram = sum(weight_bytes(model, part, dtype, only_converted=True) for part in parts), free_ram()
    if loading > ram:
        raise InputError(f"loading {model.name} takes at least {_size(loading)} of RAM, and {_size(ram)} is free")
    free = free_on_gpu(device) if device.type == "cuda" else ram - loading
    if (need := activation_bytes(model, settings, dtype)) > free:
        grid, share = model.info.grid, free / (HEADROOM * need)
        frames = int(share * grid.latent_frames(settings.num_frames) - 1) * grid.frame_stride + 1
        height, width = (
            max(1, int(size * math.sqrt(share) / step)) * step
            for size, step in ((settings.height, grid.height_step), (settings.width, grid.width_step))
        )
        shorter = f"`num_frames={frames}`; or " if frames > 1 else ""
        raise InputError(
            f"{_shape(settings)} need at least {_size(need)} of memory on {device}, and {_size(free)} is free. "
            f"What should fit: {shorter}`height={height}` `width={width}`"
        )


def activation_bytes(model: ModelFolder, settings: Sampling, dtype: torch.dtype) -> int:
    """The least that a pass holds: four tensors of the model's width, and the feed-forward layer's hidden one."""
    grid, config = model.info.grid, model.config("transformer")
    patches = (settings.height // grid.height_step) * (settings.width // grid.width_step)
    channels = 4 * config["num_attention_heads"] * config["attention_head_dim"] + config["ffn_dim"]
    return grid.latent_frames(settings.num_frames) * patches * channels * dtype.itemsize


def weight_bytes(model: ModelFolder, part: str, dtype: torch.dtype, only_converted: bool = False) -> int:
    """A component's size once loaded. Weights already stored in `dtype` stay mapped from their file and need no RAM."""
    single = model.files.get(part)
    if single and single.suffix == ".gguf":
        return single.stat().st_size
    stored_as = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}[dtype]
    unused = ("decoder.", "lm_head.", "encoder.embed_tokens.") if part == "text_encoder" else ()
    sizes = {}  # by name, so that a variant of the same weights in another file does not count twice
    for path in [single] if single else (model.fetch([part]) / part).glob("*.safetensors"):
        with open_tensors(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                if not (name.startswith(unused) or (only_converted and header.get_dtype() == stored_as)):
                    sizes[name] = math.prod(header.get_shape()) * dtype.itemsize
    return sum(sizes.values())


@contextmanager
def explaining_out_of_memory(largest: Sampling) -> Iterator[None]:
    """Explains running out of memory, which `check_memory` cannot rule out: its estimate is a lower bound."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f'out of memory, in a run of up to {_shape(largest)}. Try `offload="group"` on a GPU, '
            "fewer frames or a smaller size; `resume=True` keeps the videos that are done"
        ) from None


def free_on_gpu(device: torch.device) -> int:
    """Free bytes, counting what torch has reserved and can reuse, within any cap that the process has set."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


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


def _shape(settings: Sampling) -> str:
    return f"{settings.num_frames:,} frames of {settings.height}×{settings.width}"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
