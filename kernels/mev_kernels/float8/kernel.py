"""The Triton kernel and its launch. A program holds one row, in two pieces, as Wan's widths are not powers of two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mev_kernels.float8 import FLOAT8, LARGEST, LEAST_PEAK
from mev_kernels.triton_base import Launch, empty_like, packed


def fused(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    values, scales, width = empty_like(x, dtype=FLOAT8), x.new_empty(len(x), 1, dtype=torch.float32), x.shape[1]
    first = triton.next_power_of_2(width) // 2
    arguments = packed(x), values, scales, LARGEST, LEAST_PEAK, width, first, triton.next_power_of_2(width - first)
    Launch(quantise_kernel, len(x), arguments, {"GELU": gelu, "num_warps": 4 if width > 4096 else 2}).run()
    return values, scales


@triton.jit
def quantise_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, LARGEST: tl.constexpr, LEAST_PEAK: tl.constexpr,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x, values = x + row * WIDTH, values + row * WIDTH
    first, rest = tl.arange(0, FIRST), FIRST + tl.arange(0, REST)
    a, b = tl.load(x + first).to(tl.float32), tl.load(x + rest, mask=rest < WIDTH, other=0.0).to(tl.float32)
    if GELU:  # (1 + tanh u) / 2 = sigmoid 2u
        a *= tl.sigmoid(1.5957691 * a * (1 + 0.044715 * a * a))
        b *= tl.sigmoid(1.5957691 * b * (1 + 0.044715 * b * b))
    scale = tl.maximum(tl.maximum(tl.max(tl.abs(a)), tl.max(tl.abs(b))), LEAST_PEAK) / LARGEST
    tl.store(values + first, (a * (1 / scale)).to(values.dtype.element_ty))
    tl.store(values + rest, (b * (1 / scale)).to(values.dtype.element_ty), mask=rest < WIDTH)
    tl.store(scales + row, scale)
