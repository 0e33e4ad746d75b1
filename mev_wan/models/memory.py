"""Refusing a request that cannot fit in memory, and saying what would."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from mev_wan.errors import InputError
from mev_wan.models import free_memory
from mev_wan.models.devices import pick_device, working_dtype
from mev_wan.models.folder import ModelFolder
from mev_wan.models.footprint import Footprint
from mev_wan.models.jobs import Job
from mev_wan.models.sampling import Sampling
from mev_wan.models.setup import Runtime

OFFLOADS = (None, "model", "group", "sequential")
# A refusal rests on the least that activations take. Advice allows for several times that, and for the allocator.
HEADROOM = 2.5
RESERVE = 512 << 20
_ALLOCATION_FAULTS = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc")


@dataclass(frozen=True)
class Budget:
    footprint: Footprint
    free: int
    on_gpu: bool
    offload: str | None = None
    tiled: bool = False
    compiled: bool = False

    def need(self, settings: Sampling, headroom: float = 1.0) -> int:
        denoising = int(headroom * self.footprint.denoising(settings, self.on_gpu, self.compiled))
        decoding = int(headroom * self.footprint.decoding(settings, self.tiled, self.on_gpu))
        if self.on_gpu:
            return self.footprint.on_gpu(denoising, decoding, self.offload)
        return self.footprint.in_ram + max(denoising, decoding)

    def is_ample(self, settings: Sampling) -> bool:
        return self.need(settings, HEADROOM) + RESERVE <= self.free

    def advice(self, settings: Sampling) -> str:
        """Each single way to fit: other options, fewer frames or a smaller size. Failing those, two together."""
        offloads = OFFLOADS[OFFLOADS.index(self.offload) :] if self.on_gpu else (self.offload,)
        leaner = [replace(self, offload=mode, tiled=tiled) for mode in offloads for tiled in (self.tiled, True)]
        ways = [other._options(self) for other in leaner if other.is_ample(settings)][:1]
        for other in (self, *leaner):
            if smaller := other._smaller(settings):
                ways += [f"{way} {other._options(self)}".strip() for way in smaller]
                break
        return f"What should fit: {'; or '.join(ways)}" if ways else "No request is sure to fit in so little"

    def _options(self, present: "Budget") -> str:
        offload = f"--offload {self.offload}" if self.offload != present.offload else ""
        return f"{offload} {'--vae-tiling' if self.tiled != present.tiled else ''}".strip()

    def _smaller(self, settings: Sampling) -> list[str]:
        grid = self.footprint.grid
        lengths = range(1 + grid.frame_stride, settings.num_frames, grid.frame_stride)
        shorter = [settings.replace(num_frames=count) for count in lengths]
        narrower = []
        for height in range(grid.height_step, settings.height, grid.height_step):
            columns = round(height * settings.width / settings.height / grid.width_step)
            narrower.append(settings.replace(height=height, width=max(1, columns) * grid.width_step))
        ways = []
        for choices, words in (
            (shorter, "--num-frames {0.num_frames}"),
            (narrower, "--height {0.height} --width {0.width}"),
        ):
            if count := bisect_right(choices, False, key=lambda choice: not self.is_ample(choice)):
                ways.append(words.format(choices[count - 1]))
        return ways


def check_memory(jobs: Sequence[Job], runtime: Runtime) -> None:
    """For jobs of one setup. It reads no weights, and refuses only what cannot fit."""
    setup, device = jobs[0].setup, pick_device(runtime.device)
    on_gpu = device.type == "cuda"
    footprint = Footprint.of(ModelFolder.find(setup.model), working_dtype(device).itemsize)
    if footprint.in_ram > (ram := free_memory.free_ram()):
        raise InputError(
            f"model {setup.model}: loading it takes at least {_size(footprint.in_ram)} of RAM, and {_size(ram)} is free"
        )
    free = free_memory.free_on_gpu(device) if on_gpu else ram
    budget = Budget(footprint, free, on_gpu, runtime.offload, setup.vae_tiling, runtime.compile)
    job = max(jobs, key=lambda job: budget.need(job.request.settings))
    if (need := budget.need(settings := job.request.settings)) > free:
        raise InputError(
            f"{job.place}: {_shape(settings)} need at least {_size(need)} of memory on {device}, "
            f"and {_size(free)} is free. {budget.advice(settings)}"
        )


@contextmanager
def plain_out_of_memory(jobs: Sequence[Job]) -> Iterator[None]:
    """The estimate is a lower bound, and other programs take memory too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not exhausted and not any(fault in str(error) for fault in _ALLOCATION_FAULTS):
            raise
        largest = max((job.request.settings for job in jobs), key=lambda settings: settings.pixels)
        raise InputError(
            f"out of memory, in a run of up to {_shape(largest)}. Try --vae-tiling, --offload on a GPU, "
            "fewer frames or a smaller size; --resume keeps the videos that are done"
        ) from None


def _shape(settings: Sampling) -> str:
    return f"{settings.num_frames:,} frames of {settings.height}×{settings.width}"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
