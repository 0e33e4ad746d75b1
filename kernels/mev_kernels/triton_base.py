"""What all the Triton kernels share: how they are launched, where they can run, and a few device functions."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mev_kernels.backends import ops_are_watched

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MAX_PROGRAMS = 2**23  # HIP counts a grid's threads in 32 bits, and a program has up to 512

logger = logging.getLogger(__name__)


class Launch(NamedTuple):
    """One kernel call as data, so that it can also be compiled for a GPU that is not here."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, int]

    def run(self) -> None:
        if self.programs >= MAX_PROGRAMS:
            raise ValueError(f"{self.programs} tiles are too many for one Triton launch: split the batch.")
        with torch.cuda.device_of(next(x for x in self.arguments if isinstance(x, Tensor))):
            self.kernel[(self.programs,)](*self.arguments, **self.options)


def registered(name: str, schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that launches kernels, so that it is called as an op while ops are being watched."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        torch.library.define(f"mev_kernels::{name}", schema)
        torch.library.impl(f"mev_kernels::{name}", "default", function)
        op = getattr(torch.ops.mev_kernels, name).default
        return lambda *arguments: (op if ops_are_watched() else function)(*arguments)

    return decorate


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, if they cannot."""
    if device.type == "cpu":
        return None if INTERPRETED else "on the CPU it needs TRITON_INTERPRET=1, set before triton is imported"
    if device.type != "cuda":
        return f"it needs a CUDA or ROCm device, not {device.type}"
    name = architecture_of(device)
    if name.startswith("sm_") and int(name[3:]) < 80:
        return f"it needs an NVIDIA GPU of sm_80 or later, not {name}"
    try:  # Triton builds its launcher at the first launch, which takes a C compiler and Python's headers
        Launch(probe_kernel, 1, (torch.empty(1, device=device),), {}).run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, its exit status and a missing driver library share no base class
        cause = f"it cannot launch a kernel ({str(error).strip().partition(chr(10))[0][:200]})"
        logger.warning("Using the portable path in place of Triton: %s. It needs a C compiler and Python.h.", cause)
        return cause
    return None


@functools.cache
def architecture_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "interpreter"
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def has_descriptors(architecture: str) -> bool:
    """Whether tensor descriptors are in hardware. The interpreter runs them too."""
    return architecture == "interpreter" or (architecture.startswith("sm_") and int(architecture[3:]) >= 90)


empty_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)  # quicker than new_empty


def packed(x: Tensor) -> Tensor:
    """x, or a copy of it, contiguous and aligned."""
    return x if x.is_contiguous() and aligned(x) else x.clone(memory_format=torch.contiguous_format)


def aligned(x: Tensor) -> bool:
    """For an unaligned tensor, Triton would compile a second, slower kernel."""
    return x.data_ptr() % 16 == 0


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _interpreted_range(*bounds: tl.tensor, **_: Any) -> range:
    """Triton 3.6's interpreter cannot make a loop bound of a tensor under NumPy 2.4."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


span = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounded to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        x = (x.to(tl.float32).to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a·b in float32, never through tf32."""
    if INTERPRETED:  # the interpreter would multiply bfloat16's bit patterns
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    return narrow(tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape), x.dtype)


@triton.jit
def probe_kernel(out: tl.tensor) -> None:
    """Launched once on each GPU, to learn whether Triton works there."""
    tl.store(out, 0.0)
