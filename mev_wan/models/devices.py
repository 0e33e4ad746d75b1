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
    """Half precision on a GPU. Before sm_80, bfloat16 would force attention onto its quadratic-memory path."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
