"""What the ops' back ends share: their precision, and the reasons why one cannot run."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
load: Callable[[str], Any] = functools.cache(importlib.import_module)  # for the modules that import triton


class BackendUnavailableError(ValueError):
    """The back end that was asked for by name cannot run this call."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of sums, offsets and biases, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def ops_are_watched() -> bool:
    """A tracer or a dispatch mode, such as a checkpoint policy, would miss a launch outside a registered op.

    Otherwise torch's dispatcher can be skipped, which matters since on a GPU the host's time often decides.
    """
    return is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def kernel_obstacle(x: Tensor) -> str | None:
    """Why no Triton kernel of ours can read `x`, if none can."""
    return dtype_obstacle(x) or _device_obstacle(x.device)


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    return import_obstacle("triton") or load("mev_kernels.triton_base").device_obstacle(device)


def dtype_obstacle(x: Tensor) -> str | None:
    return None if x.dtype in FUSED_DTYPES else f"it takes float32, float16 and bfloat16, not {x.dtype}"


@functools.cache
def import_obstacle(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return f"{module} does not import ({error})"
    return None
