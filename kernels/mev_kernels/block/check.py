"""Compares the fusions' back ends with results in float64, on a given device."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.block import functions
from mev_kernels.check import BackendCheck, compare, run_check
from mev_kernels.first_use import seeded_randn

FUSIONS = ("modulated_norm", "gated_residual", "residual_norm", "rms_norm_rope")
DIFFERENTIABLE = ("x", "update", "gate", "weight", "bias")


def check_fusions(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Run the four fusions forwards and backwards, and give the worst error of each back end in each dtype."""
    # A GPU gets Wan's width and many runs of tokens; the interpreter would take too long over that.
    shape, head_dim = ((1, 9, 48), 12) if torch.device(device).type == "cpu" else ((2, 301, 1536), 128)

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        found: dict[str, float] = {}
        for fusion in FUSIONS:
            arguments = random_arguments(fusion, device, dtype, shape, head_dim)
            tested, exact = (partial(getattr(functions, fusion), **arguments, backend=x) for x in (backend, "torch"))
            inputs = {name: x for name, x in arguments.items() if name in DIFFERENTIABLE}
            found |= {f"{fusion}'s {name}": error for name, error in compare(tested, exact, **inputs).items()}
        return found

    return [run_check(errors, name, dtype) for name in ("triton", "torch") for dtype in dtypes]


def random_arguments(
    fusion: str, device: torch.device | str, dtype: torch.dtype, shape: tuple[int, int, int], head_dim: int
) -> dict[str, Any]:
    """Arguments laid out as in Wan: x is a chunk of a wider tensor, and the modulation float32 rows of one table."""
    (batch, tokens, width), draw = shape, seeded_randn(device, torch.float32)
    gate, weight, bias = draw(batch, 1, 3, width).unbind(-2)
    angle = 3 * draw(1, tokens, 1, head_dim // 2).repeat_interleave(2, -1)
    arguments = {
        "x": (2 * draw(batch, tokens, 3, width) + 1).to(dtype)[:, :, 1],
        "update": draw(*shape).to(dtype),
        "gate": gate,
        "weight": draw(width).to(dtype) if fusion == "rms_norm_rope" else weight,
        "bias": bias,
        "cos": angle.cos(),
        "sin": angle.sin(),
        "eps": 0.01,  # large enough that leaving it out would show
    }
    return {
        name: x for name, x in arguments.items() if name in inspect.signature(getattr(functions, fusion)).parameters
    }
