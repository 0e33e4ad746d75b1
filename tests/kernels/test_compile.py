"""The kernels build for each GPU within its limits. `offline_compile.py` runs apart, away from the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_KIB = {"gfx90a": 64, "gfx942": 64, "sm_80": 163, "sm_90": 227}
# Every tile at its widest, then each other compile-time switch. MEV_KERNELS_COMPILE_ALL=1 takes all combinations.
VARIANTS = [
    "--head-dim 128 --rotation 1 --dtype bfloat16 float32",
    "--head-dim 128 --rotation 0 --dtype bfloat16",
    "--head-dim 32 --rotation 1 --dtype float16",
]


def python(*arguments, **variables):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    result = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parent, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def compile_kernels(arguments, **variables):
    rows = [json.loads(line) for line in python("offline_compile.py", *arguments.split(), **variables).splitlines()]
    assert len({row["kernel"] for row in rows}) == 3
    return rows


def assert_within_limits(row):
    assert row["shared"] <= SHARED_KIB.get(row["target"], 64) * 1024, row
    timed = row["target"] == "sm_90" and row["dtype"] != "float32"  # there, wide tiles win though they spill a little
    assert row["spills"] <= (512 if timed else 0), row
    # NVIDIA's only matrix instructions for float32 are tf32.
    assert bool(row["matrix"]) != (row["dtype"] == "float32" and row["target"].startswith("sm_")), row
    assert not any("xf32" in name for name in row["matrix"]), row  # AMD's tf32


@pytest.mark.parametrize("variant", [""] if os.environ.get("MEV_KERNELS_COMPILE_ALL") else VARIANTS)
def test_kernels_fit_each_architecture(variant):
    rows = compile_kernels(variant)
    assert {row["target"] for row in rows} == set(SHARED_KIB)
    for row in rows:
        assert_within_limits(row)


def test_default_tiles_fit_another_architecture():
    for row in compile_kernels("--target sm_89 --head-dim 128 --rotation 1 --dtype bfloat16"):
        assert_within_limits(row)


def test_amd_kernels_fit_with_the_64_bit_addresses_of_tensors_over_2_gib():
    arguments = "--target gfx90a gfx942 --head-dim 128 --rotation 1 --dtype bfloat16"
    for row in compile_kernels(arguments, AMDGCN_USE_BUFFER_OPS="0"):
        assert_within_limits(row)


def test_new_shapes_compile_nothing():
    script = """
import torch
from offline_compile import launches, source
shapes = [
    {},
    dict(frames=1, size=1, events=1, length=1, heads=1),
    dict(batch=16, frames=16, size=32, events=16, length=32, heads=16, skip=16),
    dict(batch=2, frames=3, size=7, events=21, length=77, heads=3, skip=1),
]
for target in ("gfx90a", "sm_90"):
    calls = [call for shape in shapes for call in launches(target, torch.bfloat16, 128, True, **shape)]
    print(len({(ast.hash(), str(options)) for ast, options in (source(call, target) for call in calls)}))
"""
    assert python("-c", script).split() == ["3", "3"]
