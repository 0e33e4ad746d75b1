"""What needs Triton without its interpreter: building for each GPU, and a plain CPU process. They share one child."""

import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from unittest.mock import patch

import pytest
import torch

EVENT, BLOCK = "tests.kernels.offline_compile", "tests.kernels.block.offline_compile"
SHARED_KIB = {"gfx90a": 64, "gfx942": 64, "sm_80": 163, "sm_90": 227}
# Each kernel at its largest, then each other compile-time switch. MEV_KERNELS_COMPILE_ALL=1 takes all combinations.
EVENT_VARIANTS = [
    "--head-dim 128 --rotation 1 --dtype bfloat16 --gradients 0 3 --target gfx90a sm_80 sm_90",
    "--head-dim 128 --rotation 1 --dtype float32 --gradients 5 --target gfx90a sm_80",
    "--head-dim 64 --rotation 0 --dtype float16 --gradients 5 --target sm_90",
]
# The registers and shared memory of the prototypes that were timed on an H200, in bfloat16 at a head size of 128.
TIMED = {
    "pack_kernel": (72, 2048),
    "resident_kernel": (185, 114712),  # 143 registers under Triton 3.6
    "streaming_kernel": (128, 49280),
    "backward_kernel": (255, 180736),
    "unpack_kernel": (48, 16),
}
BLOCK_VARIANTS = [
    "--switches fullest --dtype bfloat16 --width 5120 --target gfx90a sm_80 sm_90",
    "--switches fullest --dtype bfloat16 --width 1536 77 --target gfx942",
    "--switches fullest --dtype bfloat16 --width 3072 --target sm_90",
    "--switches usual --dtype float32+bfloat16 --width 5120 --target sm_80",
]
if os.environ.get("MEV_KERNELS_COMPILE_ALL"):
    EVENT_VARIANTS, BLOCK_VARIANTS = [""], ["--switches fullest", "--switches all --dtype bfloat16 --width 5120"]

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="it needs triton")


@pytest.fixture(scope="module")
def child():
    """The process, and what its first calls of the ops did, before anything else could load a compiler."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with patch.dict(os.environ):
            os.environ.pop("TRITON_INTERPRET", None)
            os.environ.pop("MEV_KERNELS_BACKEND", None)
            first = pool.submit(first_calls)
        yield pool, first.result()


@pytest.fixture
def in_child(child):
    return lambda function, *arguments, **keywords: child[0].submit(function, *arguments, **keywords).result()


def first_calls():
    before = set(sys.modules)
    from mev_kernels.block.check import check_fusions
    from mev_kernels.check import attend, check_backends, ragged_problem
    from tests.kernels.block.naive import FUSIONS, random_arguments, relative_errors

    problem = ragged_problem("cpu", torch.float32)
    attend(problem._replace(q=problem.q.requires_grad_()), "auto").sum().backward()
    for fusion in FUSIONS:
        relative_errors(fusion, random_arguments(fusion, "cpu", torch.float32, (2, 3, 12), 6), "auto")
    loaded = {"triton", "torch._dynamo", "xformers"} & (set(sys.modules) - before)
    return loaded, check_backends("cpu", [torch.float32])[0], check_fusions("cpu", [torch.float32])


def test_a_plain_cpu_process_loads_no_compiler_and_refuses_triton(child):
    loaded, event, fusions = child[1]
    assert not loaded
    assert event.status == "unavailable" and re.search("TRITON_INTERPRET=1|does not import", event.reason)
    assert [check.status for check in fusions] == ["unavailable", "ok"]


def compiled(script, variant, **variables):
    with patch.dict(os.environ, variables):
        return list(import_module(script).compile_variants(variant.split()))


def assert_event_kernels_fit(rows):
    assert {"pack_kernel", "streaming_kernel", "backward_kernel", "unpack_kernel"} <= {row["kernel"] for row in rows}
    for row in rows:
        nvidia, kernel = row["target"].startswith("sm_"), row["kernel"]
        assert row["shared"] <= SHARED_KIB.get(row["target"], 99 if nvidia else 64) * 1024, row
        assert row["spills"] <= nvidia * (256 if kernel == "backward_kernel" else 32), row  # bytes
        # NVIDIA's only matrix instructions for float32 are tf32.
        multiplies = kernel in ("resident_kernel", "streaming_kernel", "backward_kernel")
        assert bool(row["matrix"]) == (multiplies and not (nvidia and row["dtype"] == "float32")), row
        assert not any("xf32" in name for name in row["matrix"]), row  # AMD's tf32


@needs_triton
@pytest.mark.parametrize("variant", EVENT_VARIANTS)
def test_event_kernels_fit_each_architecture(in_child, variant):
    assert_event_kernels_fit(in_child(compiled, EVENT, variant))


@needs_triton
def test_event_kernels_need_no_more_than_those_that_were_timed(in_child):
    rows = in_child(compiled, EVENT, "--target sm_90 --head-dim 128 --rotation 1 --dtype bfloat16 --gradients 3 0")
    rows = {row["kernel"]: row for row in rows}  # the forward kernels were timed with no log-sum-exp
    for kernel, (registers, shared) in TIMED.items():
        assert rows[kernel]["registers"] <= registers and rows[kernel]["shared"] <= shared, rows[kernel]


@needs_triton
def test_default_tiles_fit_other_architectures(in_child):
    variant = "--target sm_89 sm_120 --head-dim 128 --rotation 1 --dtype bfloat16 --gradients 3"
    assert_event_kernels_fit(in_child(compiled, EVENT, variant))


@needs_triton
def test_amd_kernels_fit_with_the_64_bit_addresses_of_tensors_over_2_gib(in_child):
    variant = "--target gfx90a gfx942 --head-dim 128 --rotation 1 --dtype bfloat16 --gradients 3"
    assert_event_kernels_fit(in_child(compiled, EVENT, variant, AMDGCN_USE_BUFFER_OPS="0"))


def distinct_event_kernels(target):
    from tests.kernels.offline_compile import launches, source

    shapes = [
        {},
        {"frames": 1, "size": 1, "events": 1, "length": 1, "heads": 1},
        {"batch": 16, "frames": 16, "size": 32, "events": 16, "length": 16, "heads": 16, "skip": 16},
        {"batch": 2, "frames": 3, "size": 7, "events": 21, "length": 77, "heads": 3, "skip": 1},
    ]
    calls = [call for shape in shapes for call in launches(target, torch.bfloat16, 128, True, **shape)]
    return len({(ast.hash(), str(options)) for ast, options in (source(call, target) for call in calls)})


@needs_triton
@pytest.mark.parametrize("target", ["gfx90a", "sm_90"])
def test_new_shapes_compile_no_event_kernel(in_child, target):
    assert in_child(distinct_event_kernels, target) == 4 + (target == "sm_90")


@needs_triton
@pytest.mark.parametrize("variant", BLOCK_VARIANTS)
def test_fusions_fit_each_architecture(in_child, variant):
    rows = in_child(compiled, BLOCK, variant)
    assert len({row["kernel"] for row in rows}) == 4
    for row in rows:
        assert row["shared"] <= SHARED_KIB[row["target"]] * 1024, row
        assert row["spills"] == 0, row


def row_offset_types_of_each_fusion_kernel():
    import triton

    from tests.kernels.block.offline_compile import launches
    from tests.kernels.offline_compile import gpu_target, source

    calls = {}
    for batch, tokens in [(1, 32760), (1, 1), (16, 32), (3, 7), (4, 190000)]:
        calls |= launches("sm_90", "bfloat16", 5120, "fullest", batch=batch, tokens=tokens)
    sources = (source(call, "sm_90") for call in calls.values())
    texts = (triton.compile(ast, target=gpu_target("sm_90"), options=options).asm["ttir"] for ast, options in sources)
    return [set(re.findall(r"tt\.addptr .* : !tt\.ptr<\w+>, (\w+)", text)) for text in texts]


@needs_triton
def test_new_lengths_compile_no_fusion_and_offsets_are_64_bit(in_child):
    assert in_child(row_offset_types_of_each_fusion_kernel) == [{"i64"}] * 4


@needs_triton
def test_sparse_kernels_fit_each_architecture_and_on_sm_90_match_the_timed_ones(in_child):
    variant = "--target gfx90a sm_80 sm_90 --dtype bfloat16 --head-dim 128"
    rows = in_child(compiled, "tests.kernels.sparse.offline_compile", variant)
    timed = {("sm_90", "vsa"): (160, 114712, 0), ("sm_90", "sla"): (255, 98324, 128)}  # the second spills there too
    assert len(rows) == 12
    for row in rows:
        limits = timed.get((row["target"], row["kernel"]), (512, SHARED_KIB[row["target"]] * 1024, 0))
        assert all(row[key] <= limit for key, limit in zip(("registers", "shared", "spills"), limits, strict=True)), row
        assert bool(row["matrix"]) == (row["kernel"] in ("vsa", "sla")), row


def distinct_sparse_kernels(target):
    from tests.kernels.offline_compile import source
    from tests.kernels.sparse.offline_compile import launches

    shapes = [{}, {"grid": (5, 30, 52), "heads": 2, "top": 4}, {"batch": 2, "grid": (1, 30, 52), "heads": 1, "top": 1}]
    calls = [call for shape in shapes for call in launches(target, torch.bfloat16, 128, **shape).values()]
    return len({(ast.hash(), str(options)) for ast, options in (source(call, target) for call in calls)})


@needs_triton
@pytest.mark.parametrize("target", ["gfx90a", "sm_90"])
def test_new_lengths_compile_no_sparse_kernel(in_child, target):
    assert in_child(distinct_sparse_kernels, target) == 4


@needs_triton
def test_the_vae_s_kernel_leaves_room_for_many_programs_on_each_architecture(in_child):
    variant = "--target sm_90 sm_80 gfx90a --dtype float16 --width 96 384 --parts 4 --output winograd"
    for row in in_child(compiled, "tests.kernels.vae.offline_compile", variant):
        assert row["registers"] <= 64 and row["shared"] <= 512, row
        assert row["spills"] <= 8 * (row["target"] == "sm_90"), row  # Triton 3.6 spills 8 bytes at 384 channels


def distinct_vae_kernels():
    from tests.kernels.offline_compile import source
    from tests.kernels.vae.offline_compile import launch

    sizes = [(1, 2, 720, 1280), (1, 1, 1, 1), (16, 8, 3, 7)]
    return len({source(launch("float16", 96, 4, "winograd", size), "sm_90")[0].hash() for size in sizes})


@needs_triton
def test_every_size_of_video_runs_the_vae_kernel_that_was_checked(in_child):
    assert in_child(distinct_vae_kernels) == 1


@needs_triton
def test_the_float8_kernel_holds_a_row_in_registers(in_child):
    rows = in_child(compiled, "tests.kernels.float8.offline_compile", "sm_89 sm_90")
    assert [row["spills"] for row in rows] == [0] * 6
    timed = {1536: 38, 8960: 95, 13824: 255}  # the registers of the prototype that was timed on an H200
    assert all(row["registers"] <= timed[row["width"]] for row in rows if row["target"] == "sm_90"), rows
