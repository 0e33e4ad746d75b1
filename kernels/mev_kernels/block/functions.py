"""The public functions: they check their arguments, then call the back end.

x is [B,N,D]. A weight, bias or gate is [D], [B,1,D] or [B,N,D], in any floating dtype. `backend` is "auto", "triton"
or "torch". Arithmetic is in float32 (float64 for such an x), and results have x's dtype, under autocast too.
"""

from collections.abc import Iterable
from types import ModuleType

import torch
from torch import Tensor

from mev_kernels.backends import check_backend, dtype_obstacle, load
from mev_kernels.block import portable
from mev_kernels.first_use import use_triton

BACKENDS = ("auto", "triton", "torch")
MAX_TRITON_WIDTH = 5120  # Wan's widest; a row must fit in one program's registers
MAX_ODD_WIDTH = 2048  # for widths that are no multiple of 16: their loads need more registers
MAX_TRITON_ROWS = 2**22 - 1  # HIP counts a grid's threads in 32 bits, and a row has up to 1,024


def modulated_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, backend: str = "auto") -> Tensor:
    """LayerNorm(x)·weight + bias."""
    return select_backend(backend, x, weight=weight, bias=bias).residual_norm(x, None, None, weight, bias, eps)[0]


def gated_residual(x: Tensor, update: Tensor, gate: Tensor | None, backend: str = "auto") -> Tensor:
    """x + update·gate, where a gate of None stands for 1."""
    return select_backend(backend, x, update=update, gate=gate).residual_norm(x, update, gate, None, None, 0.0)[0]


def residual_norm(
    x: Tensor, update: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor, eps: float, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """y = gated_residual(x, update, gate) and modulated_norm(y, weight, bias), in one pass."""
    chosen = select_backend(backend, x, update=update, gate=gate, weight=weight, bias=bias)
    y, out = chosen.residual_norm(x, update, gate, weight, bias, eps)
    return y, out


def rms_norm_rope(
    x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, eps: float, backend: str = "auto"
) -> Tensor:
    """RMSNorm(x)·weight across all heads, then RoPE on the interleaved pairs of each head.

    weight is [D]. cos and sin are WanRotaryPosEmbed's, [1,N,1,d] with each value twice, or None for the norm alone.
    """
    if weight.ndim != 1:
        raise ValueError(f"weight must be [D], not {list(weight.shape)}.")
    chosen = select_backend(backend, x, weight=weight, cos=cos, sin=sin)
    if cos is not None or sin is not None:
        _check_rotation(x, cos, sin)
    return chosen.rms_norm_rope(x, weight, cos, sin, eps)


def select_backend(backend: str, x: Tensor, **operands: Tensor | None) -> ModuleType:
    """Check the operands, and give `op` for Triton or `portable`, which have the same two functions."""
    check_backend(backend, BACKENDS)
    if x.ndim != 3 or not x.is_floating_point():
        raise ValueError(f"x must be floats [B,N,D], not {x.dtype} {list(x.shape)}.")
    given = {name: operand for name, operand in operands.items() if operand is not None}
    for name, operand in given.items():
        if name == "update" and operand.shape != x.shape:
            raise ValueError(f"update must have the shape of x, {list(x.shape)}, not {list(operand.shape)}.")
        if name not in ("cos", "sin") and not (operand.is_floating_point() and _broadcasts_to(operand, x)):
            raise ValueError(
                f"{name} must be floats [D], [B,1,D] or [B,N,D] for x of {list(x.shape)}, "
                f"not {operand.dtype} {list(operand.shape)}."
            )
        if operand.device != x.device:
            raise ValueError(f"{name} is on {operand.device}, but x is on {x.device}.")
    fused = use_triton("the block's fusions", backend, x, None, obstacle=_triton_obstacle(x, given.values()))
    return load("mev_kernels.block.op") if fused else portable


def _broadcasts_to(operand: Tensor, x: Tensor) -> bool:
    shape, (batch, tokens, width) = operand.shape, x.shape
    rows_fit = len(shape) == 3 and (shape[0] == 1 or shape[0] == batch) and (shape[1] == 1 or shape[1] == tokens)
    return (len(shape) == 1 or rows_fit) and shape[-1] == width


def _check_rotation(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None or sin is None:
        raise ValueError("Pass both cos and sin, or neither.")
    if cos.ndim != 4 or cos.shape[:3] != (1, x.shape[1], 1) or sin.shape != cos.shape:
        raise ValueError(f"cos and sin must be [1,{x.shape[1]},1,d], not {list(cos.shape)} and {list(sin.shape)}.")
    head_dim = cos.shape[-1]
    if head_dim == 0 or head_dim % 2 or x.shape[-1] % head_dim:
        raise ValueError(f"The head size must be even and divide the width, {x.shape[-1]}, but it is {head_dim}.")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rms_norm_rope has no gradient for cos or sin: detach them.")


def _triton_obstacle(x: Tensor, operands: Iterable[Tensor]) -> str | None:
    if torch.compiler.is_compiling():
        return "under torch.compile the fusions are left to the compiler"
    batch, tokens, width = x.shape
    if not 0 < width <= MAX_TRITON_WIDTH:
        return f"it takes widths from 1 to {MAX_TRITON_WIDTH}, not {width}"
    if width > MAX_ODD_WIDTH and width % 16:
        return f"above {MAX_ODD_WIDTH} it takes widths that are multiples of 16, not {width}"
    if batch * tokens > MAX_TRITON_ROWS:
        return f"it takes up to {MAX_TRITON_ROWS} tokens in a batch, not {batch * tokens}"
    for tensor in operands:
        if type(tensor) not in (Tensor, torch.nn.Parameter):  # a sharded or fake tensor has no memory of its own
            return f"it takes plain tensors, not a {type(tensor).__name__}"
        if obstacle := dtype_obstacle(tensor):
            return obstacle
    return None
