"""Compiles the real launches for GPUs that need not be present, and prints one line of JSON for each kernel.

Run it without TRITON_INTERPRET. The tests run it on a few variants; by default it takes them all.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from mev_kernels.event import binding
from mev_kernels.event import launch as event
from mev_kernels.event.reference import Problem
from mev_kernels.triton_base import Launch


def gpu_target(name):
    if name.startswith("sm_"):
        return GPUTarget("cuda", int(name[3:]), 32)
    return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)


def launches(
    target, dtype, head_dim, rotation, gradients=3, batch=1, frames=21, size=1560, events=5, length=80, heads=12, skip=0
):
    """Wan 1.3B's shapes by default. The tensors are never touched, so they take no memory."""
    q = torch.empty(batch, frames * size - skip, heads, head_dim, dtype=dtype)
    k = torch.empty(batch, events, length, heads, head_dim, dtype=dtype)
    bias, lengths = torch.empty(batch, frames, events), torch.empty(batch, events, dtype=torch.long)
    problem = Problem(q, k, k, lengths, bias if rotation else None, bias, size, skip)
    calls = []
    with (
        patch.object(Launch, "run", lambda call: calls.append(call)),
        patch.object(event, "architecture_of", lambda _: target),
    ):
        if not gradients:
            times = torch.empty(batch, frames, dtype=torch.float64 if dtype == torch.float32 else torch.float32)
            inputs = k.flatten(3), torch.empty(k.shape[:3], dtype=torch.bool), torch.empty(batch, events, 2), times
            binding.bind(*inputs, 8.0, True, (0.35, 0.1, 1.0))
        out, lse = event.forward(problem, gradients > 0)
        if gradients:
            event.backward(problem, out, out, lse, gradients == 5)
    return list({call.kernel: call for call in calls}.values())


def source(launch, target):
    """What Triton would compile for this launch, with the specialisation that it would infer itself."""
    kernel, backend = launch.kernel, make_backend(gpu_target(target))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *description = kernel._pack_args(backend, launch.options, *bind(*launch.arguments, **launch.options))
    return ASTSource(kernel, *description), options.__dict__


def resources(launch, target):
    ast, options = source(launch, target)
    compiled = triton.compile(ast, target=gpu_target(target), options=options)
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        registers, spills = (int(re.search(rf"\.vgpr_{x}: +(\d+)", text)[1]) for x in ("count", "spill_count"))
        matrix = set(re.findall(r"\bv_(?:mfma|wmma)\w+", text))
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, spills = (int(re.search(rf"{x}:(\d+)", text)[1]) for x in ("REG", "STACK"))
        matrix = set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", compiled.asm["ptx"]))
    return {"shared": compiled.metadata.shared, "registers": registers, "spills": spills, "matrix": sorted(matrix)}


def compile_variants(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=["gfx90a", "gfx942", "sm_80", "sm_90"])
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--head-dim", nargs="+", type=int, default=[128, 64, 32, 16])
    parser.add_argument("--rotation", nargs="+", type=int, default=[1, 0])
    parser.add_argument(
        "--gradients", nargs="+", type=int, default=[0, 3, 5], help="none; q, k and v; offset and bias too"
    )
    args = vars(parser.parse_args(argv))
    for variant in itertools.product(*args.values()):
        target, dtype, *switches = variant
        for launch in launches(target, getattr(torch, dtype), *switches):
            row = {**dict(zip(args, variant, strict=True)), "kernel": launch.kernel.__name__}
            yield row | resources(launch, target)


if __name__ == "__main__":
    for row in compile_variants():
        print(json.dumps(row), flush=True)
