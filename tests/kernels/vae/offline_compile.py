"""Compiles the VAE's real launches for GPUs that need not be present, and prints a line of JSON for each.

Run `python -m tests.kernels.vae.offline_compile` without TRITON_INTERPRET.
"""

import argparse
import itertools
import json
from unittest.mock import patch

import torch

from mev_kernels.triton_base import Launch
from mev_kernels.vae import Unsummed
from mev_kernels.vae.kernel import fused
from tests.kernels.offline_compile import resources


def launch(dtype, width, parts, output, size=(1, 2, 720, 1280)):
    frames = torch.empty(*size, width, dtype=getattr(torch, dtype), device="meta")
    row, history = frames[0, 0, 0, 0], None if output == "sum" else frames
    with patch.object(Launch, "run", autospec=True) as run:
        fused(Unsummed([frames] * parts, row), history, None if output == "sum" else row, output == "winograd", True)
    return run.call_args.args[0]


def compile_variants(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=["gfx90a", "gfx942", "sm_80", "sm_90"])
    parser.add_argument("--dtype", nargs="+", default=["float16", "float32"])
    parser.add_argument("--width", nargs="+", type=int, default=[3, 96, 192, 384, 640, 1024])
    parser.add_argument("--parts", nargs="+", type=int, default=[4, 1])
    parser.add_argument("--output", nargs="+", default=["winograd", "frames", "sum"])
    args = vars(parser.parse_args(argv))
    for target, *variant in itertools.product(*args.values()):
        yield dict(zip(args, (target, *variant), strict=True)) | resources(launch(*variant), target)


if __name__ == "__main__":
    for row in compile_variants():
        print(json.dumps(row), flush=True)
