"""Choosing between an op's Triton kernels and its portable path. The kernels are checked once on each GPU."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from mev_kernels.backends import BackendUnavailableError, default_backend, kernel_obstacle

# probe(randn, fused, *variant): an op's results on a small input, from the kernels if `fused`, else the portable path.
Probe = Callable[..., Sequence[Tensor]]

CHECKED_DEVICES = ("cuda",)  # ROCm too
_THREAD = "mev-kernels-first-use"

logger = logging.getLogger(__name__)
_warn_once = functools.cache(logger.warning)
_faults: dict[Hashable, str | None] = {}
_lock = threading.Lock()


def use_triton(
    name: str, backend: str, x: Tensor, probe: Probe | None, *variant: Hashable, obstacle: str | None = None
) -> bool:
    """Whether the op called `name` runs its kernels on x. For the `backend` "triton" it does, or this raises.

    For "auto" it does on a GPU, unless the op has an `obstacle` or the kernels fail `probe`. That runs once for each
    device, dtype and `variant`, which holds whatever else selects the compiled code, such as the head size.
    Call this in a registered op's body: code that a compiler traces gets the portable path.
    """
    traced = torch.compiler.is_dynamo_compiling() or type(x) not in (Tensor, torch.nn.Parameter)
    if backend == "auto" and not traced:
        backend = default_backend()
    if backend != "triton" and not (backend == "auto" and x.device.type in CHECKED_DEVICES):
        return False
    obstacle = "it takes plain tensors, and cannot be traced" if traced else obstacle or kernel_obstacle(x)
    fault = None if obstacle or probe is None else _fault(probe, x.device, x.dtype, variant)
    if backend == "triton" and (obstacle or fault):
        raise BackendUnavailableError(f"The triton back end cannot run: {obstacle or fault}.")
    if fault:
        with _lock:
            _warn_once(f"Using the portable path for {name} on {x.device}, in place of Triton: {fault}.")
    return not (obstacle or fault)


def seeded_randn(device: torch.device | str, dtype: torch.dtype) -> Callable[..., Tensor]:
    """A `randn(*shape)` that draws the same numbers for any device, and leaves torch's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


def _fault(probe: Probe, device: torch.device, dtype: torch.dtype, variant: tuple[Hashable, ...]) -> str | None:
    if (key := (probe, device, dtype, variant)) in _faults:
        return _faults[key]
    if device.type not in CHECKED_DEVICES or threading.current_thread().name.startswith(_THREAD):
        return None  # a probe may call the op that it checks
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # comparing would wait for the device
        return "it was not called before this CUDA graph's capture, so it is unchecked"
    # A new thread has none of the caller's autocast, inference mode, dispatch modes or saved-tensor hooks.
    with _lock, ThreadPoolExecutor(1, _THREAD) as pool:
        if key not in _faults:
            _faults[key] = pool.submit(_compare, *key).result()
    return _faults[key]


def _compare(probe: Probe, device: torch.device, dtype: torch.dtype, variant: tuple[Hashable, ...]) -> str | None:
    def results(fused: bool) -> list[Tensor]:
        return [result.detach().cpu().double() for result in probe(seeded_randn(device, dtype), fused, *variant)]

    torch.autograd.set_multithreading_enabled(False)  # in this thread: autograd's own may be the one that waits for it
    allowed = 2**-5 if dtype == torch.bfloat16 else 2**-8  # both paths round, and the portable one may use tf32
    try:
        for actual, expected in zip(results(True), results(False), strict=True):
            if not (error := (actual - expected).norm()) <= allowed * expected.norm():
                return f"its result on a small input is off by {error / expected.norm():.1%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # compilers and drivers raise all sorts
        return f"it failed on a small input ({type(failure).__name__}: {' '.join(str(failure).split())[:200]})"
    return None
