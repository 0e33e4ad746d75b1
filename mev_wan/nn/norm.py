"""torch's norms on the fused ops: float32 inside, and the input's dtype outside, under autocast too."""

import torch
from torch import Tensor, nn

from mev_kernels.block import modulated_norm, rms_norm_rope


class FusedLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if _is_one_kernel_in_torch(x, self.weight):
            return super().forward(x)
        return modulated_norm(x, self.weight, self.bias, self.eps)


class RotaryRMSNorm(nn.RMSNorm):
    """RMSNorm across the heads of x [B,N,D], then RoPE if it is given."""

    eps: float

    def forward(self, x: Tensor, cos: Tensor | None = None, sin: Tensor | None = None) -> Tensor:
        if x.ndim != 3 or (cos is None and _is_one_kernel_in_torch(x, self.weight)):
            return super().forward(x)
        return rms_norm_rope(x, self.weight, cos, sin, self.eps)


def _is_one_kernel_in_torch(x: Tensor, weight: Tensor) -> bool:
    """That kernel takes the host far less time than a Triton launch, and the host's time decides a small layer's."""
    eager_on_gpu = x.is_cuda and not torch.compiler.is_compiling()
    return eager_on_gpu and x.dtype == weight.dtype and not torch.is_autocast_enabled("cuda")
