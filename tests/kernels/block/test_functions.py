"""Which back end a call gets, and what bad arguments get."""

import pytest
import torch

from mev_kernels import BackendUnavailableError, block
from mev_kernels.block import portable
from mev_kernels.block.functions import select_backend
from mev_kernels.check import TOLERANCE
from tests.kernels.block.naive import random_arguments, relative_errors


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def gpu(first_use_checks, device):
    """Without a GPU, "auto" takes the CPU for one, and finds the interpreter."""
    return device


@pytest.mark.parametrize(("variable", "fused"), [("", True), ("auto", True), ("triton", True), ("sdpa", False)])
def test_auto_on_a_gpu(monkeypatch, gpu, variable, fused):
    monkeypatch.setenv("MEV_KERNELS_BACKEND", variable)
    x = torch.ones(1, 1, 8, device=gpu)
    assert (select_backend("auto", x) is not portable) == fused
    assert select_backend("torch", x) is portable


def test_auto_on_the_cpu_takes_triton_only_when_told(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    assert select_backend("auto", torch.ones(1, 1, 8)) is portable
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    assert select_backend("auto", torch.ones(1, 1, 8)) is not portable


@pytest.mark.parametrize(
    ("width", "change", "reason"),
    [
        (8, lambda x: x.double(), "not torch.float64"),
        (8, lambda x: x.as_subclass(Subclass), "not a Subclass"),
        (5136, lambda x: x, "widths from 1 to 5120"),
        (2049, lambda x: x, "multiples of 16"),
    ],
)
def test_what_triton_cannot_take_goes_the_portable_way(gpu, width, change, reason):
    arguments = random_arguments("residual_norm", gpu, torch.float32, (1, 2, width), 2)
    arguments["update"] = change(arguments["update"])
    assert max(relative_errors("residual_norm", arguments, "auto").values()) <= TOLERANCE[torch.float32]
    with pytest.raises(BackendUnavailableError, match=reason):
        block.residual_norm(**arguments, backend="triton")


def test_too_many_tokens_for_one_grid(gpu):
    x = torch.ones(1, device=gpu).expand(2, 2**21, 8)
    assert select_backend("auto", x) is portable
    assert select_backend("auto", x[:, 1:]) is not portable


@pytest.mark.parametrize(
    ("fusion", "change", "message"),
    [
        ("gated_residual", {"backend": "sdpa"}, "one of auto, triton, torch"),
        ("gated_residual", {"x": torch.ones(3, 12)}, "x must be"),
        ("gated_residual", {"update": torch.ones(2, 1, 12)}, "update must have the shape of x"),
        ("gated_residual", {"gate": torch.ones(2, 2, 12)}, "gate must be"),
        ("gated_residual", {"gate": torch.ones(12, device="meta")}, "gate is on meta"),
        ("modulated_norm", {"weight": torch.ones(1)}, "weight must be"),
        ("modulated_norm", {"bias": torch.ones(12, dtype=torch.long)}, "bias must be floats"),
        ("rms_norm_rope", {"weight": torch.ones(2, 1, 12)}, r"weight must be \[D\]"),
        ("rms_norm_rope", {"sin": None}, "both cos and sin"),
        ("rms_norm_rope", dict.fromkeys(["cos", "sin"], torch.ones(1, 2, 1, 6)), r"must be \[1,3,1,d\]"),
        ("rms_norm_rope", dict.fromkeys(["cos", "sin"], torch.ones(1, 3, 1, 8)), "divide the width"),
        ("rms_norm_rope", dict.fromkeys(["cos", "sin"], torch.ones(1, 3, 1, 3)), "must be even"),
        ("rms_norm_rope", {"cos": torch.ones(1, 3, 1, 6, requires_grad=True)}, "no gradient for cos"),
    ],
)
def test_bad_arguments(fusion, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(block, fusion)(**random_arguments(fusion, "cpu", torch.float32, (2, 3, 12), 6) | change)
