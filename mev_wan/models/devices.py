"""Choosing and naming the device."""

import platform

import torch

from mev_wan.errors import InputError


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or else the GPU if there is one. ROCm cards are called "cuda" too."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name}: {str(error).splitlines()[0].partition('. ')[0]}") from None


def working_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
