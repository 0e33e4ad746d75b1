"""The op as matrix products, in float64."""

import torch
import torch.nn.functional as F

from mev_kernels.check import worst_error
from mev_kernels.vae import between_convolutions

# Winograd's sums as matrices: from four products to two frames, and from four frames to four inputs.
_FROM_PRODUCTS = torch.tensor([[1, 1, 1, 0], [0, 1, -1, -1]])
_TO_INPUTS = torch.tensor([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])


def reference(x, history, gain, winograd):
    """x's sum, the new history and the next convolution's inputs, in float64. It changes no argument."""
    parts, count = torch.stack(x.parts).double(), x.shape[1]
    pairs = torch.einsum("fm,mbp...->bpf...", _FROM_PRODUCTS[:, : len(parts)].to(parts), parts).flatten(1, 2)
    total = sum((t for t in (x.bias, x.skip) if t is not None), pairs[:, :count] if len(parts) > 1 else parts[0])
    frames = torch.cat([history, total if gain is None else F.silu(F.normalize(total, dim=-1) * gain)], 1)
    windows = torch.cat([frames, frames[:, :1]], 1).unfold(1, 4, 2)  # a single frame's window needs a fourth
    inputs = torch.einsum("mf,...f->m...", _TO_INPUTS.to(frames), windows)[: count + 2]
    return [total, frames[:, -2:], *(inputs if winograd else [frames])]


def relative_error(x, history, gain, winograd, backend):
    expected = reference(x, history, gain, winograd)
    inputs = between_convolutions(x, history, gain, winograd, backend=backend)
    return worst_error([*x.parts, history, *inputs], expected)
