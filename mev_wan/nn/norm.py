"""torch's norms on the fused ops: float32 inside, and the input's dtype outside, under autocast too."""

from torch import Tensor, nn

from mev_kernels.block import modulated_norm, rms_norm_rope


class FusedLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return modulated_norm(x, self.weight, self.bias, self.eps)


class RotaryRMSNorm(nn.RMSNorm):
    """RMSNorm across the heads of x [B,N,D], then RoPE if it is given."""

    eps: float

    def forward(self, x: Tensor, cos: Tensor | None = None, sin: Tensor | None = None) -> Tensor:
        if x.ndim != 3:
            return super().forward(x)
        return rms_norm_rope(x, self.weight, cos, sin, self.eps)
