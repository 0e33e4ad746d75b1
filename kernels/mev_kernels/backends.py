"""What the ops share: their precision, their registration with torch, and the reasons why a back end cannot run."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
load: Callable[[str], Any] = functools.cache(importlib.import_module)  # for the modules that import triton


class BackendUnavailableError(ValueError):
    """The back end that was asked for by name cannot run this call."""


def check_backend(name: str, choices: Sequence[str], source: str = "backend") -> None:
    if name not in choices:
        raise BackendUnavailableError(f"{source} must be one of {', '.join(choices)}, not {name!r}.")


def default_backend() -> str:
    """What "auto" stands for."""
    return os.environ.get("MEV_KERNELS_BACKEND") or "auto"


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors as autocast, if it is on, would give them to a matrix product."""
    if (device := tensors[0].device.type) == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    return [x.to(torch.get_autocast_dtype(device)) if x.dtype in FUSED_DTYPES else x for x in tensors]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of sums, offsets and biases, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise RuntimeError('This attention has second derivatives only with backend="reference".')


def register_op(
    name: str, schema: str, function: Any, fake: Any, backward: Any = _refuse_second_derivative, save: Any = None
) -> Any:
    """Piece by piece, because `torch.library.custom_op` imports torch._dynamo at the first call."""
    torch.library.define(op := f"mev_kernels::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(op, "default", function)
    torch.library.register_fake(op, fake)
    torch.library.register_autograd(op, backward, setup_context=save)
    return getattr(torch.ops.mev_kernels, name).default


def input_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """For use in an op's body, which runs below autograd: enable_grad alone does not undo that."""
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return list(torch.autograd.grad(function(*leaves), leaves, grad))


def ops_are_watched() -> bool:
    """A tracer or a dispatch mode, such as a checkpoint policy, would miss a launch outside a registered op.

    Otherwise torch's dispatcher can be skipped, which matters since on a GPU the host's time often decides.
    """
    return is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def kernel_obstacle(x: Tensor) -> str | None:
    """Why no Triton kernel of ours can read `x`, if none can."""
    return dtype_obstacle(x) or import_obstacle("triton") or load("mev_kernels.triton_base").device_obstacle(x.device)


def head_obstacle(q: Tensor) -> str | None:
    return None if q.shape[-1] <= 128 else f"it takes head sizes up to 128, not {q.shape[-1]}"


def dtype_obstacle(x: Tensor) -> str | None:
    return None if x.dtype in FUSED_DTYPES else f"it takes float32, float16 and bfloat16, not {x.dtype}"


@functools.cache
def import_obstacle(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return f"{module} does not import ({error})"
    return None
