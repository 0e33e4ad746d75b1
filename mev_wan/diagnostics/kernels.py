"""`doctor`'s check of every kernel and back end on one device."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import torch

from mev_kernels.backends import FUSED_DTYPES
from mev_kernels.block.check import check_fusions
from mev_kernels.check import BackendCheck, check_backends, check_sparse, check_vae, check_window


def check_kernels(device: torch.device, dtypes: Sequence[torch.dtype] = FUSED_DTYPES) -> list[tuple[str, BackendCheck]]:
    """Each op's name, with its result on one back end in one dtype.

    On the CPU the kernels need Triton's interpreter, which cannot be turned off again, so it gets a new process.
    """
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        with patch.dict(os.environ, TRITON_INTERPRET="1"), ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(check_kernels, device, dtypes).result()
    ops = {"event attention": check_backends, "block fusions": check_fusions, "window": check_window}
    ops |= {"sparse attention": check_sparse, "VAE": check_vae}
    return [(op, result) for op, run in ops.items() for result in run(device, dtypes)]
