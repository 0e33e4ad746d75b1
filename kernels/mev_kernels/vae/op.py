"""The op and its portable path. Frames are channels-last, [B,T,H,W,C], and nothing has a gradient.

Winograd's F(2,3) along time turns a 3×3×3 convolution of two frames into four 2D ones, in place of six. For frames
d0…d3 and weights (a, b, c) in time, it convolves d0 − d2, d1 + d2, d2 − d1 and d1 − d3 with a, (a + b + c)/2,
(a − b + c)/2 and c. Of those products m0…m3, the two frames are m0 + m1 + m2 and m1 − m2 − m3. One frame needs no m3.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mev_kernels.backends import accumulation_dtype
from mev_kernels.first_use import use_triton

HISTORY = 2  # earlier frames that a causal convolution reads


@dataclass
class Unsummed:
    """A convolution's result, before its bias [C] and the skip connection [B,T,H,W,C] are added."""

    parts: list[Tensor]  # the frames, or Winograd's products: four of [B,T/2,H,W,C], or three for one frame
    bias: Tensor | None = None
    skip: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        batch, count, *picture = self.parts[0].shape
        return batch, 2 * count if len(self.parts) == 4 else count, *picture

    def become(self, parts: list[Tensor]) -> None:
        self.parts, self.bias, self.skip = parts, None, None


def between_convolutions(
    x: Unsummed,
    history: Tensor | None = None,
    gain: Tensor | None = None,
    winograd: bool = False,
    keep: bool = True,
    backend: str = "auto",
) -> list[Tensor]:
    """Sum x in place, so that it holds one part. Without `keep` it is left with none, to free the memory.

    With a `history` [B,2,H,W,C], return the next convolution's inputs: that history and then silu(gain·x/‖x‖), or x
    itself if there is no `gain`. They are one tensor of T + 2 frames or, with `winograd`, one for each product.
    The last two of those frames overwrite `history`.
    """
    first, (_, frames, _, _, width) = x.parts[0], x.shape
    if winograd and frames > 1 and frames % 2:
        raise ValueError(f"Winograd's method takes one frame or an even number, not {frames}.")
    if history is not None and not (history.is_contiguous() and history.shape == (len(first), HISTORY, *x.shape[2:])):
        raise ValueError(f"The history must be {HISTORY} contiguous frames like x's, not {list(history.shape)}.")
    if history is None and len(x.parts) == 1 and x.bias is None and x.skip is None:
        return []
    variant = width, len(x.parts) > 1, history is not None, gain is not None, winograd
    obstacle = None if width <= 1024 and first.numel() < 2**32 else "it takes 1,024 channels and 2³² numbers at most"
    if use_triton("the VAE", backend, first, probe, *variant, obstacle=obstacle):
        from mev_kernels.vae.kernel import fused

        return fused(x, history, gain, winograd, keep)
    return _portable(x, history, gain, winograd, keep)


def probe(randn: Callable[..., Tensor], fused: bool, width: int, *switches: bool) -> list[Tensor]:
    """For four frames, and for one. Sizes are no part of the compiled kernel, so this runs the caller's very one."""
    (products, causal, norm, winograd), backend = switches, "triton" if fused else "torch"
    results = []
    for frames, pairs, count in ((4, 2, 4), (1, 1, 3)):
        parts = list(randn(count, 2, pairs, 3, 7, width)) if products else [randn(2, frames, 3, 7, width)]
        x = Unsummed(parts, randn(width), randn(2, frames, 3, 7, width))
        history, gain = randn(2, HISTORY, 3, 7, width), randn(width) * width**0.5
        results += between_convolutions(x, history if causal else None, gain if norm else None, winograd, True, backend)
        results += [*x.parts, history]
    return results


def _portable(x: Unsummed, history: Tensor | None, gain: Tensor | None, winograd: bool, keep: bool) -> list[Tensor]:
    total = _sum(x)
    x.become([total] if keep else [])
    if history is None:
        return []
    count = total.shape[1]
    frames = total.new_empty(len(total), HISTORY + count, *total.shape[2:])
    frames[:, :HISTORY] = history
    if gain is None:
        frames[:, HISTORY:] = total
    else:  # a length in float16 could overflow, and would then give zeros that no check could see
        length = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=accumulation_dtype(total.dtype))
        F.silu(torch.div(total, length.clamp_(min=1e-12), out=frames[:, HISTORY:]).mul_(gain), inplace=True)
    history.copy_(frames[:, -HISTORY:])
    if not winograd:
        return [frames]
    d0, d1, d2, d3 = (frames[:, first : first + count : 2] for first in range(4))
    return [d0 - d2, d1 + d2, d2 - d1, *([d1 - d3] if count > 1 else [])]


def _sum(x: Unsummed) -> Tensor:
    if x.bias is not None:
        x.parts[len(x.parts) > 1].add_(x.bias)  # m1 goes into both frames
    total = x.parts[0]
    if len(x.parts) > 1:
        total, (m0, m1, m2, *m3) = total.new_empty(x.shape), x.parts
        torch.add(m0.add_(m1), m2, out=total[:, 0::2])
        if m3:
            torch.sub(m1.sub_(m2), m3[0], out=total[:, 1::2])
    return total if x.skip is None else total.add_(x.skip)
