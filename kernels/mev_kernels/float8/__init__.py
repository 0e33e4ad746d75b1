"""Rounding a matrix to float8 with a scale for each row, as `torch._scaled_mm` takes it. Nothing has a gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from mev_kernels.backends import check_backend, load
from mev_kernels.first_use import use_triton

FLOAT8, LARGEST, LEAST_PEAK = torch.float8_e4m3fn, 448.0, 1e-12


def quantise_rows(x: Tensor, gelu: bool = False, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Values [N,C] and float32 scales [N,1], whose product is x [N,C], or with `gelu` its tanh-approximated GELU."""
    check_backend(backend, ("auto", "triton", "torch"))
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix [N,C], not {list(x.shape)}.")
    if use_triton("rounding to float8", backend, x, _probe, x.shape[1], gelu):
        return load("mev_kernels.float8.kernel").fused(x, gelu)
    x = torch.nn.functional.gelu(x.float(), approximate="tanh") if gelu else x.float()
    scales = x.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK) / LARGEST
    return (x / scales).to(FLOAT8), scales


def _probe(randn: Callable[..., Tensor], fused: bool, width: int, gelu: bool) -> list[Tensor]:
    values, scales = quantise_rows(randn(16, width), gelu, "triton" if fused else "torch")
    return [values.float() * scales]
