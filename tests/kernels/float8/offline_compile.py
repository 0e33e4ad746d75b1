"""Compiles the float8 kernel's real launches for GPUs that need not be present."""

from unittest.mock import patch

import torch

from mev_kernels.float8.kernel import fused
from mev_kernels.triton_base import Launch
from tests.kernels.offline_compile import resources


def compile_variants(targets):
    for width, gelu in ((1536, False), (8960, True), (13824, True)):
        with patch.object(Launch, "run", autospec=True) as run:
            fused(torch.empty(32760, width, dtype=torch.bfloat16, device="meta"), gelu)
        yield from ({"target": target, "width": width} | resources(run.call_args.args[0], target) for target in targets)
