"""Prints the memory estimate beside the measured peak, for Wan 1.3B's shapes on random weights.

Both leave out the weights. On a GPU the peak is the allocator's; on the CPU it is the rise in resident memory (Linux),
at small sizes. Run `python -m benchmarks.memory_estimate`. It fails if an estimate is not a lower bound.
"""

import argparse
import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan

from mev_wan.models.devices import device_name, pick_device, working_dtype
from mev_wan.models.footprint import Footprint
from mev_wan.models.latents import decode_in_pieces
from mev_wan.models.sampling import Sampling
from mev_wan.models.shortcuts import MAX_WINDOW
from mev_wan.models.wan_transformer import MEVWanTransformer3DModel
from mev_wan.models.window import TimeWindow

LAYERS = 2  # blocks run one after another, so more of them add only weights
STEPS = {"cuda": [(480, 832, 81), (480, 832, 961), (720, 1280, 81)], "cpu": [(96, 160, 81), (48, 80, 481)]}
DECODES = {"cuda": [(480, 832, 41), (720, 1280, 9)], "cpu": [(128, 208, 9), (32, 512, 9)]}


def peak(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed pages that still count as resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def step(model: MEVWanTransformer3DModel, settings: Sampling) -> None:
    like = model.patch_embedding.weight
    latents = _latents(settings, like.device).to(like.dtype)
    window = {"window": TimeWindow(MAX_WINDOW)} if latents.shape[2] > MAX_WINDOW else None
    model(latents, torch.ones(1, device=like.device), like.new_ones(1, 32, 4096), attention_kwargs=window)


def decode(vae: AutoencoderKLWan, settings: Sampling, tiled: bool) -> None:
    vae.use_tiling = tiled
    for _ in decode_in_pieces(vae, _latents(settings, vae.device)):
        pass


def _latents(settings: Sampling, device: torch.device) -> torch.Tensor:
    return torch.randn(1, 16, settings.num_frames // 4 + 1, settings.height // 8, settings.width // 8, device=device)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device = pick_device(parser.parse_args().device)
    dtype = working_dtype(device)
    with device:
        model = MEVWanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=LAYERS, event_preset=None)
        vae = AutoencoderKLWan().eval()
    for name, weight in model.eval().named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            weight.data = weight.data.to(dtype)
    footprint = Footprint(dict(model.config), dict(vae.config), {}, dtype.itemsize)

    cases: list[tuple[str, Sampling, int, Callable[[], None]]] = []
    for height, width, frames in STEPS[device.type]:
        settings = Sampling(height=height, width=width, num_frames=frames)
        estimate = footprint.denoising(settings, device.type == "cuda")
        cases.append(("step", settings, estimate, partial(step, model, settings)))
    for height, width, frames in DECODES[device.type]:
        settings = Sampling(height=height, width=width, num_frames=frames)
        for name, tiled in (("decode", False), ("tiled decode", True)):
            estimate = footprint.decoding(settings, tiled, device.type == "cuda")
            cases.append((name, settings, estimate, partial(decode, vae, settings, tiled)))

    print(f"{device_name(device)}\n{'':28}{'estimate':>12}{'peak':>12}   peak/estimate")
    ratios = []
    for name, settings, estimate, work in cases:
        ratios.append((measured := peak(work, device)) / estimate)
        shape = f"{settings.height}×{settings.width}×{settings.num_frames}"
        print(f"{name:14}{shape:14}{estimate >> 20:8,} MiB{measured >> 20:8,} MiB   {ratios[-1]:.2f}", flush=True)
    if min(ratios) < 1:
        raise SystemExit("an estimate is above its peak, so a request that fits could be refused")


if __name__ == "__main__":
    main()
