"""Compares the op's back ends with the float64 reference, on a given device."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.check import BackendCheck, run_check
from mev_kernels.vae.op import Unsummed, between_convolutions, examples

# Winograd's sums as matrices: from four products to two frames, and from four frames to four inputs.
_FROM_PRODUCTS = torch.tensor([[1, 1, 1, 0], [0, 1, -1, -1]])
_TO_INPUTS = torch.tensor([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])


def reference(x: Unsummed, history: Tensor, gain: Tensor | None, winograd: bool) -> list[Tensor]:
    """x's sum, the new history and the next convolution's inputs, in float64. It changes no argument."""
    parts, count = torch.stack(x.parts).double(), x.shape[1]
    pairs = torch.einsum("fm,mbp...->bpf...", _FROM_PRODUCTS[:, : len(parts)].to(parts), parts).flatten(1, 2)
    total = sum((t for t in (x.bias, x.skip) if t is not None), pairs[:, :count] if len(parts) > 1 else parts[0])
    frames = torch.cat([history, total if gain is None else F.silu(F.normalize(total, dim=-1) * gain)], 1)
    windows = torch.cat([frames, frames[:, :1]], 1).unfold(1, 4, 2)  # a single frame's window needs a fourth
    inputs = torch.einsum("mf,...f->m...", _TO_INPUTS.to(frames), windows)[: count + 2]
    return [total, frames[:, -2:], *(inputs if winograd else [frames])]


def relative_error(x: Unsummed, history: Tensor, gain: Tensor | None, winograd: bool, backend: str) -> float:
    """The worst ‖result − reference‖ / ‖reference‖ among the op's results; infinite for NaN."""
    expected = reference(x, history, gain, winograd)
    inputs = between_convolutions(x, history, gain, winograd, backend=backend)
    errors = [(a - b).norm() / b.norm() for a, b in zip([*x.parts, history, *inputs], expected, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def check_vae(device: torch.device | str, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[BackendCheck]:
    """With and without Winograd's method on both sides, for four frames and for one."""

    def errors(backend: str, dtype: torch.dtype) -> dict[str, float]:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        return {
            f"the result for {x.shape[1]} frames, {winograd=}": relative_error(x, history, gain, winograd, backend)
            for winograd in (False, True)
            for x, history, gain in examples(lambda *shape: draw(shape).to(device, dtype), 96, winograd)
        }

    return [run_check(name, dtype, partial(errors, name, dtype)) for name in ("triton", "torch") for dtype in dtypes]
