"""Compares the attentions and the VAE's op with results in float64, on a given device."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mev_kernels.backends import FUSED_DTYPES, BackendUnavailableError, accumulation_dtype
from mev_kernels.event.attention import event_attention
from mev_kernels.event.reference import Problem
from mev_kernels.first_use import seeded_randn
from mev_kernels.sparse.attention import VSA_TILE, block_sparse_attention, sla_attention, vsa_attention
from mev_kernels.sparse.reference import block_count
from mev_kernels.vae import op as vae
from mev_kernels.window import plan_window, window_attention

# In half precision, twice the gap between 1 and the next number.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


@dataclass(frozen=True)
class BackendCheck:
    """How one back end did in one dtype. One that raises is "wrong", and its `error` is None."""

    backend: str
    dtype: torch.dtype
    status: Literal["ok", "wrong", "unavailable"]
    error: float | None = None  # the worst relative error over the output and the gradients
    reason: str = ""


def check_backends(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Run each back end forwards and backwards, on whole frames and on a slice that is cut in mid-frame."""
    # A GPU gets Wan's head size and several tiles a frame; the interpreter would take too long over that.
    size, heads, head_dim, count = (9, 1, 64, 3) if torch.device(device).type == "cpu" else (300, 2, 128, 5)

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        make = partial(ragged_problem, device, dtype, batch=1, tokens_per_frame=size, heads=heads, head_dim=head_dim)
        whole = relative_errors(make(frames=count, events=5, max_length=20), backend, timing=True)
        return whole | {f"a slice's {name}": x for name, x in relative_errors(make(trim=(5, 3)), backend).items()}

    return [run_check(errors, name, dtype) for name in ("triton", "sdpa", "xformers") for dtype in dtypes]


def check_window(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Forwards and backwards at Wan's head size, on two videos whose events start at different frames."""
    frames, window = torch.arange(15, device=device), 7  # runs of two frames, and a last run of one
    frequencies = 10000.0 ** -(torch.arange(22, dtype=torch.float64, device=device) / 22)
    plan = plan_window(torch.stack([frames // 6 * 6, (frames >= 2) * 2]), window, frequencies)
    size, attention = 5 if torch.device(device).type == "cpu" else 100, partial(window_attention, plan=plan)

    def errors(_: str, dtype: torch.dtype) -> dict[str, float]:
        q, k, v = seeded_randn(device, dtype)(3, 2, len(frames) * size, 2, 128)
        return compare(attention, attention, q=q, k=k, v=v)

    return [run_check(errors, "sdpa", dtype) for dtype in dtypes]


def check_sparse(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """The op, with gradients, on ragged tiles. VSA and SLA keep every block, so that rounding changes no choice."""
    grid, heads = ((5, 2, 3), (1, 16)) if torch.device(device).type == "cpu" else ((7, 10, 13), (2, 128))
    kept = torch.arange(2 * heads[0] * 3 * (count := block_count(grid, VSA_TILE))).view(2, -1, count, 3) % (count + 1)

    def run(backend: str, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        with torch.no_grad():
            methods = vsa_attention(q, k, v, q, grid, 0, backend), sla_attention(q, k, v, torch.neg, 1, backend)
        return [block_sparse_attention(q, k, v, kept, VSA_TILE, VSA_TILE, grid, backend), *methods]

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        q, k, v = seeded_randn(device, dtype)(3, 2, math.prod(grid), *heads)
        return compare(partial(run, backend), partial(run, "reference"), q=q, k=k, v=v)

    return [run_check(errors, name, dtype) for name in ("triton", "sdpa") for dtype in dtypes]


def check_vae(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """With and without Winograd's method on both sides, against the portable path in float64 on the CPU."""

    def error(backend: str, dtype: torch.dtype, winograd: bool) -> float:
        variant, rounded = (96, winograd, True, True, winograd), seeded_randn("cpu", dtype)
        actual = vae.probe(seeded_randn(device, dtype), backend == "triton", *variant)
        return worst_error([x.cpu() for x in actual], vae.probe(lambda *size: rounded(*size).double(), False, *variant))

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        return {f"the result with {winograd=}": error(backend, dtype, winograd) for winograd in (False, True)}

    return [run_check(errors, name, dtype) for name in ("triton", "torch") for dtype in dtypes]


def working_sdpa_backends(device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> list[str]:
    """Which of torch's own attentions ("flash", "efficient", "cudnn", "math") train correctly at Wan's head size."""
    (q, k, v), sdpa = seeded_randn(device, dtype)(3, 1, 2, 256, 128), F.scaled_dot_product_attention

    def errors(backend: str, _: torch.dtype) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):  # torch explains every refusal at length
            return compare(sdpa_kernel(SDPA_BACKENDS[backend])(sdpa), sdpa, query=q, key=k, value=v)

    return [name for name in SDPA_BACKENDS if run_check(errors, name, dtype).status == "ok"]


def ragged_problem(
    device: torch.device | str,
    dtype: torch.dtype,
    *,
    batch: int = 2,
    frames: int = 4,
    tokens_per_frame: int = 21,
    events: int = 3,
    max_length: int = 37,
    heads: int = 2,
    head_dim: int = 32,
    rotation: bool = True,
    trim: tuple[int, int] = (0, 0),
    seed: int = 0,
) -> Problem:
    """Random arguments with NaN wherever the op must not read. `trim` drops queries from either end.

    Frame 0 reaches the first event, which is of full length. Frame 1 reaches none, and a third event is padding.
    """
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(batch, frames * tokens_per_frame - sum(trim), heads, head_dim, generator=generator)
    k, v = torch.randn(2, batch, events, max_length, heads, head_dim, generator=generator)
    lengths = torch.randint(1, max_length + 1, (batch, events), generator=generator)
    lengths[:, 0], lengths[:, 2:3] = max_length, 0
    padding = torch.arange(max_length) >= lengths[..., None]
    k[padding] = v[padding] = torch.nan

    offset, bias = torch.randn(2, batch, frames, events, generator=generator)
    skipped = torch.rand(bias.shape, generator=generator) < 0.3
    skipped[:, 0, 0], skipped[:, 1:2] = False, True
    offset, bias = (5 * offset).masked_fill(skipped, torch.nan), bias.masked_fill(skipped, -torch.inf)

    q, k, v = (x.to(device, dtype) for x in (q, k, v))
    offset, bias = (x.to(device, accumulation_dtype(dtype)) for x in (offset, bias))
    return Problem(q, k, v, lengths.to(device), offset if rotation else None, bias, tokens_per_frame, trim[0])


def attend(problem: Problem, backend: str) -> Tensor:
    """`event_attention` on bundled arguments."""
    return event_attention(**problem._asdict(), backend=backend)


def relative_errors(problem: Problem, backend: str, timing: bool = False) -> dict[str, float]:
    """‖result − reference‖ / ‖reference‖ for "out" and each gradient, such as "dq"; infinite for NaN.

    With `timing`, offset and bias get gradients too, which takes other kernels.
    """

    def run(backend: str, **inputs: Any) -> Tensor:
        return attend(problem._replace(**inputs), backend)

    names = "q", "k", "v", *("offset", "bias") * timing
    inputs = {name: x for name in names if (x := getattr(problem, name)) is not None}
    return compare(partial(run, backend), partial(run, "reference"), **inputs)


def run_check(measure: Callable[..., dict[str, float]], backend: str, dtype: torch.dtype) -> BackendCheck:
    """Call `measure(backend, dtype)`, and compare the relative errors that it returns with the dtype's tolerance."""
    try:
        errors = measure(backend, dtype)
    except BackendUnavailableError as error:
        return BackendCheck(backend, dtype, "unavailable", reason=str(error))
    except Exception as error:  # compilers and drivers raise all sorts, and the other back ends still need checking
        return BackendCheck(backend, dtype, "wrong", reason=f"{type(error).__name__}: {error}")
    name, worst = max(errors.items(), key=lambda item: item[1])
    if worst > TOLERANCE[dtype]:
        return BackendCheck(backend, dtype, "wrong", worst, f"{name} is off by more than {TOLERANCE[dtype]:.1e}.")
    return BackendCheck(backend, dtype, "ok", worst)


def compare(function: Callable[..., Any], reference: Callable[..., Any], **inputs: Tensor) -> dict[str, float]:
    """Relative errors against `reference` in float64: "out", "out2" and so on, then "d" + each input's name.

    Both functions take the inputs by name, and return one tensor or several.
    """
    grads: list[Tensor] = []  # drawn in the first call's dtype, and reused for the reference

    @torch.enable_grad()
    def results(function: Callable[..., Any], dtype: torch.dtype | None) -> dict[str, Tensor]:
        leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
        outs = function(**leaves)
        outs = [outs] if isinstance(outs, Tensor) else outs
        if not grads:
            generator = torch.Generator().manual_seed(1)
            grads.extend(torch.randn(out.shape, generator=generator).to(out) for out in outs)
        loss = torch.stack([(out * grad).sum() for out, grad in zip(outs, grads, strict=True)]).sum()
        names = ["out", *(f"out{n + 1}" for n in range(1, len(outs))), *(f"d{name}" for name in inputs)]
        values = *(out.detach() for out in outs), *torch.autograd.grad(loss, list(leaves.values()))
        return dict(zip(names, values, strict=True))

    actual, expected = results(function, None), results(reference, torch.float64)
    return {name: worst_error([actual[name]], [expected[name]]) for name in expected}


def worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest ‖actual − expected‖ / ‖expected‖: absolute where the answer is zero, and infinite for NaN."""
    errors = []
    for result, answer in zip(actual, expected, strict=True):
        norm = (answer := answer.to(accumulation_dtype(answer.dtype))).norm()
        errors.append((result - answer).norm() / norm.where(norm > 1e-9, 1))
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()
