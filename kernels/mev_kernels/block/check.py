"""Compares the fusions' back ends with results in float64, on a given device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.block import gated_residual, modulated_norm, residual_norm, rms_norm_rope
from mev_kernels.check import BackendCheck, compare, run_check
from mev_kernels.first_use import seeded_randn

_EPS = 0.01  # large enough that leaving it out would show


def check_fusions(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """Run the four fusions forwards and backwards, and give the worst error of each back end in each dtype."""
    # A GPU gets Wan's width and many runs of tokens; the interpreter would take too long over that.
    batch, tokens, width, head_dim = (1, 9, 48, 12) if torch.device(device).type == "cpu" else (2, 301, 1536, 128)

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        def of(fusion: Callable[..., Any], constants: dict[str, Any], **inputs: torch.Tensor) -> dict[str, float]:
            tested, exact = (partial(fusion, **constants, backend=name) for name in (backend, "torch"))
            return {f"{fusion.__name__}'s {name}": error for name, error in compare(tested, exact, **inputs).items()}

        # As in Wan, x is a chunk of a wider tensor, and the modulation float32 rows of one table.
        randn = seeded_randn(device, torch.float32)
        x, update = (2 * randn(batch, tokens, 3, width) + 1).to(dtype)[:, :, 1], randn(batch, tokens, width).to(dtype)
        gate, weight, bias = randn(batch, 1, 3, width).unbind(-2)
        angle = 3 * randn(1, tokens, 1, head_dim // 2).repeat_interleave(2, -1)
        return (
            of(modulated_norm, {"eps": _EPS}, x=x, weight=weight, bias=bias)
            | of(gated_residual, {}, x=x, update=update, gate=gate)
            | of(residual_norm, {"eps": _EPS}, x=x, update=update, gate=gate, weight=weight, bias=bias)
            | of(
                rms_norm_rope, {"eps": _EPS, "cos": angle.cos(), "sin": angle.sin()}, x=x, weight=randn(width).to(dtype)
            )
        )

    return [run_check(errors, name, dtype) for name in ("triton", "torch") for dtype in dtypes]
