"""What the ops' back ends share: their precision, and the reasons why one cannot run."""

import functools
import importlib

import torch
from torch import Tensor

FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class BackendUnavailableError(ValueError):
    """The back end that was asked for by name cannot run this call."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of sums, offsets and biases, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def kernel_obstacle(x: Tensor) -> str | None:
    """Why no Triton kernel of ours can read `x`, if none can."""
    if obstacle := dtype_obstacle(x) or import_obstacle("triton"):
        return obstacle
    from mev_kernels.triton_base import device_obstacle

    return device_obstacle(x.device)


def dtype_obstacle(x: Tensor) -> str | None:
    return None if x.dtype in FUSED_DTYPES else f"it takes float32, float16 and bfloat16, not {x.dtype}"


@functools.cache
def import_obstacle(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return f"{module} does not import ({error})"
    return None
