"""The public functions. q, k and v are [B,N,H,d], and `backend` is "auto", "triton", "sdpa" or "reference"."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mev_kernels.backends import accumulation_dtype, autocast, check_backend
from mev_kernels.sparse import op
from mev_kernels.sparse.reference import Shape, block_count

BACKENDS = ("auto", "triton", "sdpa", "reference")
VSA_TILE, SLA_BLOCKS = (4, 4, 4), ((128, 1, 1), (64, 1, 1))


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, kept: Tensor, query_block: int | Shape, key_block: int | Shape,
    grid: Shape | None = None, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """softmax(q·k/√d)·v, where each block of queries sees only the blocks of keys that it keeps.

    Args:
        kept: integer [B, H, query blocks, K]. Numbers that name no key block, such as −1, are padding.
        query_block, key_block: a number of consecutive tokens or, with `grid`, a tile's frames, rows and columns.
        grid: the frames, rows and columns that the N tokens fill. Tokens and tiles are numbered in row-major order.
    """
    if any(isinstance(block, int) != (grid is None) for block in (query_block, key_block)):
        raise ValueError("Blocks must be numbers of tokens without `grid`, and (frames, rows, columns) with it.")
    queries, keys = ((block, 1, 1) if isinstance(block, int) else block for block in (query_block, key_block))
    q, k, v = _checked(backend, (q, k, v), grid := grid or (q.shape[1], 1, 1), queries, keys)
    rows = q.shape[0], q.shape[2], block_count(grid, queries)
    if kept.shape[:-1] != rows or not kept.numel() or kept.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"`kept` must be int32 or int64 {[*rows, 'K ≥ 1']}, not {kept.dtype} {list(kept.shape)}.")
    return op.attend(backend, q, k, v, kept.to(q.device), grid, queries, keys)


def vsa_attention(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor, grid: Shape, sparsity: float, backend: str = "auto"
) -> Tensor:
    """FastWan's video sparse attention, on 4×4×4 tiles of `grid`. `gate` [B,N,H,d] comes from `to_gate_compress`.

    With S = q̄·k̄/√d between the tiles' means, a query attends to its tile's top ⌈(1 − sparsity)·tiles⌉ by S, and
    gate ⊙ softmax(S)·v̄ is added.
    """
    q, k, v, gate = _checked(backend, (q, k, v, gate), *(shapes := (grid, VSA_TILE, VSA_TILE)))
    mean_q, mean_k, mean_v = (op.pool(backend, x, VSA_TILE, shapes).to(q.dtype) for x in (q, k, v))
    scores = mean_q @ mean_k.mT / q.shape[-1] ** 0.5
    kept = _top(scores, 1 - sparsity, math.ceil)
    return op.attend(backend, q, k, v, kept, *shapes, added=gate, factor=scores.softmax(-1) @ mean_v)


def sla_attention(
    q: Tensor, k: Tensor, v: Tensor, project: Callable[[Tensor], Tensor], keep: float = 0.1, backend: str = "auto"
) -> Tensor:
    """TurboWan's sparse-linear attention. `project` is `proj_l`, an affine map of d channels in q's dtype.

    Each run of 128 queries attends to its top ⌊keep·blocks⌋ runs of 64 keys by q̄·k̄, and
    project(φ(q)·φ(k)ᵀv / (1e-5 + φ(q)·Σφ(k))) is added, where φ is a softmax over channels.
    """
    q, k, v = _checked(backend, (q, k, v), *(shapes := ((q.shape[1], 1, 1), *SLA_BLOCKS)))
    mean_q, mean_k = (op.pool(backend, x.detach(), block, shapes) for x, block in zip((q, k), SLA_BLOCKS, strict=True))
    mean_k = mean_k - mean_k.mean(2, keepdim=True)  # changes no ranking, and saves half precision's digits
    kept = _top(mean_q.to(q.dtype) @ mean_k.to(q.dtype).mT, keep, math.floor)
    linear = _linear_attention(project, *(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    return op.attend(backend, q, k, v, kept, *shapes, added=linear, factor=q.new_ones(mean_q.shape))


def _linear_attention(project: Callable[[Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On [B,H,N,d]. φ(q) sums to 1, so with z = 1e-5 + Σφ(k) this is softmax(q + log z)·(φ(k)ᵀv / z), an attention over
    d unit keys that reads q once. Its weights also sum to 1, so `project` acts on its d values and not on N tokens.
    """
    features, share = k.transpose(1, 2).softmax(-1, dtype=k.dtype).transpose(1, 2), 1 / k.shape[2]
    mass = share * (1e-5 + features.sum(2, keepdim=True, dtype=accumulation_dtype(k.dtype)))
    # Means over the tokens, since sums would overflow float16.
    means = torch.baddbmm(q.new_zeros(()), features.flatten(0, 1).mT, v.flatten(0, 1), beta=0, alpha=share)
    values = project((means.unflatten(0, q.shape[:2]) / mass.mT).to(q.dtype))
    units = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device).expand_as(values).contiguous()
    bias = (mass * q.shape[-1]).log().to(q.dtype)  # near zero, where rounding costs least
    return scaled_dot_product_attention(q, units, values, bias, scale=1.0)


def _top(scores: Tensor, share: float, rounding: Callable[[float], int]) -> Tensor:
    if not 0 <= share <= 1:
        raise ValueError(
            f"`sparsity` and `keep` must be from 0 to 1, but this call would keep {share:.0%} of the keys."
        )
    return scores.detach().topk(max(1, rounding(share * scores.shape[-1])), sorted=False).indices


def _checked(backend: str, tensors: Sequence[Tensor], grid: Shape, *blocks: Shape) -> Sequence[Tensor]:
    """The tensors, as autocast would cast them."""
    check_backend(backend, BACKENDS)
    tensors = autocast(*tensors)
    q, kinds = tensors[0], [(list(x.shape), x.dtype, x.device) for x in tensors]
    if q.ndim != 4 or not q.numel() or not q.is_floating_point() or any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"The inputs must be floats [B,N,H,d], all alike and not empty, not {kinds}.")
    if any(len(shape) != 3 or min(shape) < 1 for shape in (grid, *blocks)) or math.prod(grid) != q.shape[1]:
        raise ValueError(f"`grid` {grid} must hold {q.shape[1]} tokens, and it and {blocks} need three positive sides.")
    return tensors
