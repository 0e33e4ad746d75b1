"""`doctor`'s check of every kernel and back end on one device."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import torch

from mev_kernels import check
from mev_kernels.block.check import check_fusions
from mev_kernels.vae.check import check_vae


class KernelCheck(NamedTuple):
    """One op, on one back end, in one dtype. The last three fields are `BackendCheck`'s."""

    op: str
    backend: str
    dtype: str
    status: str
    error: float | None
    reason: str


def check_kernels(device: torch.device) -> list[KernelCheck]:
    """On the CPU the kernels need Triton's interpreter, which cannot be turned off again, so it gets a process."""
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        command, environment = [sys.executable, "-m", __name__], os.environ | {"TRITON_INTERPRET": "1"}
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
        return [KernelCheck(*row) for row in json.loads(printed.splitlines()[-1])]
    ops = {"event attention": check.check_backends, "block fusions": check_fusions, "window": check.check_window}
    ops |= {"sparse attention": check.check_sparse, "VAE": check_vae}
    return [
        KernelCheck(op, each.backend, str(each.dtype).removeprefix("torch."), each.status, each.error, each.reason)
        for op, run in ops.items()
        for each in run(device)
    ]


if __name__ == "__main__":
    print(json.dumps(check_kernels(torch.device("cpu"))))
