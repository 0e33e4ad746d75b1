"""`doctor`'s check of every kernel and back end on one device."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import torch

from mev_kernels import check
from mev_kernels.block.check import check_fusions


def check_kernels(device: torch.device) -> list[tuple[str, check.BackendCheck]]:
    """Each op's name, with its result on one back end in one dtype.

    On the CPU the kernels need Triton's interpreter, which cannot be turned off again, so it gets a new process.
    """
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        with patch.dict(os.environ, TRITON_INTERPRET="1"), ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(check_kernels, device).result()
    ops = {"event attention": check.check_backends, "block fusions": check_fusions, "window": check.check_window}
    ops |= {"sparse attention": check.check_sparse, "VAE": check.check_vae}
    return [(op, result) for op, run in ops.items() for result in run(device)]
