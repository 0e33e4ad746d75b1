"""Compares the fusions' back ends with the float64 reference, on a given device."""

import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.block import functions, reference
from mev_kernels.check import BackendCheck, compare, run_check

FUSIONS = ("modulated_norm", "gated_residual", "residual_norm", "rms_norm_rope")
DIFFERENTIABLE = ("x", "update", "gate", "weight", "bias")


def check_fusions(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Run the four fusions forwards and backwards, and give the worst error of each back end in each dtype."""
    # A GPU gets Wan's width and many runs of tokens; the interpreter would take too long over that.
    shape, head_dim = ((1, 9, 48), 12) if torch.device(device).type == "cpu" else ((2, 301, 1536), 128)

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        return {
            f"{fusion}'s {name}": error
            for fusion in FUSIONS
            for name, error in relative_errors(
                fusion, random_arguments(fusion, device, dtype, shape, head_dim), backend
            ).items()
        }

    return [run_check(name, dtype, partial(errors, name, dtype)) for name in ("triton", "torch") for dtype in dtypes]


def random_arguments(
    fusion: str,
    device: torch.device | str,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    head_dim: int,
    modulation: str = "sample",
) -> dict[str, Any]:
    """Arguments laid out as in Wan: x is a chunk of a wider tensor, and the modulation float32 rows of one table.

    `modulation` says whether weight, bias and gate are "shared" [D], for each "sample" or for each "token".
    """
    batch, tokens, width = shape
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    rows = {"shared": (), "sample": (batch, 1), "token": (batch, tokens)}[modulation]
    gate, weight, bias = draw(*rows, 3, width).to(device).unbind(-2)
    angle = 3 * draw(1, tokens, 1, head_dim // 2).repeat_interleave(2, -1).to(device)
    arguments = {
        "x": (2 * draw(batch, tokens, 3, width) + 1).to(device, dtype)[:, :, 1],
        "update": draw(shape).to(device, dtype),
        "gate": gate,
        "weight": draw(width).to(device, dtype) if fusion == "rms_norm_rope" else weight,
        "bias": bias,
        "cos": angle.cos(),
        "sin": angle.sin(),
        "eps": 0.01,  # large enough that leaving it out would show
    }
    return {name: arguments[name] for name in inspect.signature(getattr(reference, fusion)).parameters}


def relative_errors(
    fusion: str, arguments: dict[str, Any], backend: str, trained: Collection[str] = DIFFERENTIABLE
) -> dict[str, float]:
    """‖result − reference‖ / ‖reference‖ for each output, and for the gradient of each `trained` argument."""
    exact = {name: x.double() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    return compare(
        partial(getattr(functions, fusion), **arguments, backend=backend),
        partial(getattr(reference, fusion), **exact),
        **{name: x for name, x in arguments.items() if name in trained and x is not None},
    )
