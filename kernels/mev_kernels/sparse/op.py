"""`torch.ops.mev_kernels.sparse_attention`, which a compiler sees as one step, and the choice of its back end."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mev_kernels.backends import head_obstacle, load, register_op, wants_grad
from mev_kernels.first_use import use_triton
from mev_kernels.sparse import portable
from mev_kernels.sparse.reference import Shape, block_count, block_of_token, reference_attention

_PROBLEM = "Tensor q, Tensor k, Tensor v, Tensor kept, SymInt[] grid, SymInt[] queries, SymInt[] keys"
_FORWARD = f"(str backend, {_PROBLEM}, Tensor? added, Tensor? factor) -> Tensor"
_BACKWARD = f"(Tensor grad, {_PROBLEM}) -> Tensor[]"
_KERNELS = "mev_kernels.sparse.launch"  # imported on demand, since it imports Triton


def attend(backend: str, *problem: Any, added: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
    """Attention + added·factor: `added` [B,N,H,d] has a row for each token, `factor` [B,H,blocks,d] for each block."""
    if backend == "reference":
        return _add(reference_attention(*problem), problem, added, factor)
    if wants_grad(*problem[:3], added, factor):
        return _add(_forward_op(backend, *problem, None, None), problem, added, factor)
    return _forward_op(backend, *problem, added, factor)


def pool(backend: str, x: Tensor, block: Shape, shapes: tuple[Shape, ...]) -> Tensor:
    """Each block's mean, for a problem with these `shapes`. A compiler fuses the portable path into one pass itself."""
    fused = not (torch.compiler.is_compiling() or wants_grad(x)) and _use_triton(backend, [x], *shapes)
    return (load(_KERNELS) if fused else portable).pool(x, shapes[0], block)


def _add(out: Tensor, problem: tuple[Any, ...], added: Tensor | None, factor: Tensor | None) -> Tensor:
    if added is None or factor is None:
        return out
    return out + added * factor.transpose(1, 2)[:, block_of_token(problem[4], problem[5], out.device)]


def _use_triton(backend: str, tensors: list[Tensor], grid: Shape, queries: Shape, keys: Shape) -> bool:
    x, depth, obstacle = tensors[0], max(queries[0], keys[0]), head_obstacle(tensors[0])
    if depth * grid[1] * grid[2] * max(x.shape[2] * x.shape[3], *(each.stride(1) for each in tensors)) >= 2**31:
        obstacle = "a block's frames must span fewer than 2³¹ numbers"
    variant = x.shape[-1], (min(grid[0], depth + 1), *grid[1:]), tuple(queries), tuple(keys)
    return use_triton("block-sparse attention", backend, x, _probe, *variant, obstacle=obstacle)


def _probe(randn: Callable[..., Tensor], fused: bool, head_dim: int, *shapes: Shape) -> list[Tensor]:
    """On a few frames of the caller's size, so that the compiled code that is checked is the code that will run."""
    backend, q = "triton" if fused else "sdpa", randn(1, math.prod(shapes[0]), 2, head_dim)
    k, v, added = (q.roll(shift, -1) for shift in (1, 2, 3))
    count, key_count = (block_count(shapes[0], block) for block in shapes[1:])
    kept, factor = randn(1, 2, count, key_count).argsort(stable=True)[..., :4], randn(1, 2, count, head_dim) / 8
    out = attend(backend, q, k, v, kept, *shapes, added=added, factor=factor)
    return [out, *(pool(backend, q, block, shapes) for block in shapes[1:] if math.prod(block) <= 128)]


def _forward(backend: str, *arguments: Any) -> Tensor:
    if _use_triton(backend, list(arguments[:3]), *arguments[4:7]):
        return load(_KERNELS).attend(*arguments)
    return _add(portable.attend(*arguments[:7]), arguments, *arguments[7:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.shapes = inputs[5:8]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_backward_op(grad, *ctx.saved_tensors, *ctx.shapes), *[None] * 6


_forward_op = register_op(
    "sparse_attention", _FORWARD, _forward, lambda backend, q, *rest: q.new_empty(q.shape), _differentiate, _save
)
_backward_op = register_op(
    "sparse_attention_backward", _BACKWARD, portable.attend_backward, lambda *x: [t.new_empty(t.shape) for t in x[1:4]]
)
