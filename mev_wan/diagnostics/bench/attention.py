"""`block_sparse_attention` on FastWan's and TurboWan's blocks, against dense attention and FlexAttention."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mev_kernels import block_sparse_attention, sla_attention, vsa_attention
from mev_kernels.sparse.attention import SLA_BLOCKS, VSA_TILE
from mev_kernels.sparse.portable import members
from mev_kernels.sparse.reference import Shape, block_count
from mev_kernels.window import dense_attention
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload, precise_run, tensor_workload
from mev_wan.diagnostics.bench.op import check_flex
from mev_wan.diagnostics.bench.results import OURS, Trial
from mev_wan.diagnostics.bench.rig import Rig

TILES, RUNS = "20% of 4×4×4 tiles", "10% of 128×64 blocks"


def problems(trial: Trial, rig: Rig) -> dict[str, tuple[Any, ...]]:
    """q, k, v, random kept blocks, the grid and the blocks' two shapes."""
    q, k, v = rig.randn(3, 1, trial.tokens, rig.widths.heads, rig.widths.head_dim)

    def problem(share: float, grid: Shape, queries: Shape, keys: Shape) -> tuple[Any, ...]:
        scores = rig.randn(1, rig.widths.heads, block_count(grid, queries), block_count(grid, keys))
        return q, k, v, scores.topk(max(1, round(share * scores.shape[-1]))).indices, grid, queries, keys

    grid = trial.latent_frames, trial.height // 16, trial.width // 16
    return {TILES: problem(0.2, grid, VSA_TILE, VSA_TILE), RUNS: problem(0.1, (trial.tokens, 1, 1), *SLA_BLOCKS)}


def reference(problem: tuple[Any, ...], grads: Outputs | None) -> Outputs:
    """The portable path in a higher precision, since the reference stores every score."""
    return precise_run(_ours("sdpa", *problem[3:]), problem[:3], grads)


def contest(trial: Trial, rig: Rig) -> Contest:
    cases, head_dim = problems(trial, rig), rig.widths.head_dim
    project = torch.nn.Linear(head_dim, head_dim).to(rig.device, rig.dtype)
    q, k, v, _, grid, *_ = cases[TILES]
    grads = [torch.randn_like(q)] if trial.backward else None
    workload = partial(tensor_workload, inputs=(q, k, v), grads=grads)

    def flex(problem: tuple[Any, ...]) -> Workload:
        check_flex(q, trial.backward)
        return workload(torch.compile(_flex(*problem[3:]), fullgraph=True, dynamic=False))

    contenders = [Contender("dense", partial(workload, dense_attention))]
    for blocks, problem in cases.items():
        expected = cache(partial(reference, problem, grads))
        contenders.append(Contender(OURS, partial(workload, _ours("auto", *problem[3:])), blocks, reference=expected))
        contenders.append(Contender("FlexAttention", partial(flex, problem), blocks, True, expected))
    contenders.append(Contender("VSA", partial(workload, partial(vsa_attention, gate=q, grid=grid, sparsity=0.8))))
    contenders.append(Contender("SLA", partial(workload, partial(sla_attention, project=project))))
    note = (
        "VSA and SLA are the whole methods, with pooling, choosing and their second branch. FlexAttention has to "
        "reorder the tokens for tiles. Errors are against the portable path in a higher precision."
    )
    return Contest(contenders, note=note)


def _ours(backend: str, kept: Tensor, grid: Shape, queries: Shape, keys: Shape) -> Callable[..., Tensor]:
    return lambda q, k, v: block_sparse_attention(q, k, v, kept, queries, keys, grid, backend)


def _flex(kept: Tensor, grid: Shape, queries: Shape, keys: Shape) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    tokens, sizes, tiled = math.prod(grid), (math.prod(queries), math.prod(keys)), keys == VSA_TILE
    order = members(grid, keys, kept.device)[:-1].flatten()
    real, places, order = order < tokens, order.argsort()[:tokens], order.clamp(max=tokens - 1)
    lists = torch.nn.functional.pad(kept, (0, block_count(grid, keys) - kept.shape[-1])).int()
    counts, length = torch.full_like(lists[..., 0], kept.shape[-1]), len(order) if tiled else tokens
    blocks = (counts, lists) if tiled else (counts * 0, lists * 0, counts, lists)  # masked, then unmasked
    make: Any = partial(BlockMask.from_kv_blocks, BLOCK_SIZE=sizes, seq_lengths=(length, length))
    mask = make(*blocks, mask_mod=(lambda b, h, i, j: real[j]) if tiled else None)
    options: Any = {"BLOCK_M": sizes[0], "BLOCK_N": sizes[1], "num_warps": sizes[0] // 16}

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = ((x[:, order] if tiled else x).transpose(1, 2) for x in inputs)
        out: Any = flex_attention(q, k, v, block_mask=mask, kernel_options=options)
        return out.transpose(1, 2)[:, places] if tiled else out.transpose(1, 2)

    return attend
