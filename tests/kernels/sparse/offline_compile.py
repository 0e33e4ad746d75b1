"""Compiles the block-sparse launches for GPUs that need not be present. Run it without TRITON_INTERPRET."""

import argparse
import itertools
import json
import math
from unittest.mock import patch

import torch

from mev_kernels.sparse import launch
from mev_kernels.sparse.attention import SLA_BLOCKS, VSA_TILE
from mev_kernels.sparse.reference import block_count
from mev_kernels.triton_base import Launch
from tests.kernels.offline_compile import resources


def launches(target, dtype, head_dim, batch=1, grid=(21, 30, 52), heads=12, top=51):
    """Wan 1.3B's shapes by default. The inputs are never touched, so they take no memory."""
    q, line, calls = torch.empty(batch, math.prod(grid), heads, head_dim, dtype=dtype), (math.prod(grid), 1, 1), []
    tiles, runs = (batch, heads, block_count(grid, VSA_TILE)), (batch, heads, block_count(line, SLA_BLOCKS[0]))
    tile_lists, run_lists = (torch.empty(*rows, top, dtype=torch.long) for rows in (tiles, runs))
    with patch.object(Launch, "run", lambda self: calls.append(self)):
        with patch.object(launch, "architecture_of", lambda device: target):
            launch.attend(q, q, q, tile_lists, grid, VSA_TILE, VSA_TILE, q, q.new_empty(*tiles, head_dim))
            launch.attend(q, q, q, run_lists, line, *SLA_BLOCKS, q, q.new_empty(*runs, head_dim))
        launch.pool(q, grid, VSA_TILE)
        launch.pool(q, line, SLA_BLOCKS[0])
    return dict(zip(["vsa", "sla", "pool tiles", "pool runs"], calls, strict=True))


def compile_variants(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=["gfx90a", "gfx942", "sm_80", "sm_90"])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--head-dim", nargs="+", type=int, default=[128, 64, 24])
    args = vars(parser.parse_args(argv))
    for variant in itertools.product(*args.values()):
        target, dtype, head_dim = variant
        for name, call in launches(target, getattr(torch, dtype), head_dim).items():
            yield {**dict(zip(args, variant, strict=True)), "kernel": name} | resources(call, target)


if __name__ == "__main__":
    for row in compile_variants():
        print(json.dumps(row), flush=True)
