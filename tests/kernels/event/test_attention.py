"""The public function: its checks, its casts and its choice of back end."""

from unittest.mock import Mock

import pytest
import torch

from mev_kernels import BackendUnavailableError, event_attention
from mev_kernels.check import attend, ragged_problem

BAD_INPUT = {
    r"q must be \[B,N,H,d\]": lambda p: {"q": p.q.flatten(2)},
    r"k, v \[B,E,S,H,d\]": lambda p: {"v": p.v[:, :, :3]},
    "share a floating dtype": lambda p: {"v": p.v.half()},
    "lengths must be integers": lambda p: {"lengths": p.lengths.float()},
    r"\[B,E\] = \[2, 3\]": lambda p: {"lengths": p.lengths[:1]},
    "bias must be floats": lambda p: {"bias": p.bias > 0},
    r"= \[2, F, 3\]": lambda p: {"bias": p.bias.mT},
    "offset must have the shape of bias": lambda p: {"offset": p.offset[:, :2]},
    "even head size": lambda p: {"q": p.q[..., :5], "k": p.k[..., :5], "v": p.v[..., :5]},
    "bias is on meta": lambda p: {"bias": p.bias.to("meta")},
    "83 tokens do not divide into 4 frames": lambda p: {"q": p.q[:, 1:], "tokens_per_frame": None},
    "Tokens 1 to 85 do not lie within 4 frames": lambda p: {"token_offset": 1},
    "Tokens -1 to 83": lambda p: {"token_offset": -1},
    "tokens_per_frame=0": lambda p: {"tokens_per_frame": 0},
}


@pytest.fixture
def problem(device):
    return ragged_problem(device, torch.float32, max_length=5)


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(problem, message):
    with pytest.raises(ValueError, match=message):
        attend(problem._replace(**BAD_INPUT[message](problem)), "auto")


def test_frames_share_the_tokens_by_default(problem):
    assert torch.equal(event_attention(*problem[:6], "sdpa"), attend(problem, "sdpa"))


@pytest.mark.parametrize("name", ["sdpa", "reference"])
def test_autocast_casts_q_k_and_v_and_nothing_else(device, problem, name):
    q, k, v = (x.bfloat16() for x in problem[:3])
    mixed = problem._replace(q=problem.q.requires_grad_(), v=v)
    with torch.autocast(device, torch.bfloat16):
        out = attend(mixed, name)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, attend(problem._replace(q=q, k=k, v=v), name))
    assert torch.autograd.grad(out.sum(), mixed.q)[0].dtype == torch.float32


def test_autocast_leaves_float64_alone(device):
    problem = ragged_problem(device, torch.float64)
    with torch.autocast(device, torch.bfloat16):
        out = attend(problem, "auto")
    torch.testing.assert_close(out, attend(problem, "reference"), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "message"), [(torch.float64, 32, "float64"), (torch.float32, 130, "130")]
)
def test_what_triton_cannot_take_is_an_error_by_name_and_portable_by_default(device, dtype, head_dim, message):
    problem = ragged_problem(device, dtype, head_dim=head_dim)
    with pytest.raises(BackendUnavailableError, match=message):
        attend(problem, "triton")
    assert torch.equal(attend(problem, "auto"), attend(problem, "sdpa"))


def test_xformers_refuses_the_cpu():
    with pytest.raises(BackendUnavailableError, match="CUDA or ROCm"):
        attend(ragged_problem("cpu", torch.float32), "xformers")


def test_unknown_backends_are_named(monkeypatch, problem):
    with pytest.raises(ValueError, match=r"backend must be one of auto, triton.*'flash'"):
        attend(problem, "flash")
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "flash")
    with pytest.raises(ValueError, match="MEV_KERNELS_BACKEND must be one of"):
        attend(problem, "auto")


def test_the_environment_replaces_only_auto(monkeypatch, device):
    problem = ragged_problem(device, torch.float64)
    monkeypatch.setenv("MEV_KERNELS_BACKEND", "triton")
    with pytest.raises(BackendUnavailableError, match="triton back end"):
        attend(problem, "auto")
    assert attend(problem, "sdpa").isfinite().all()


def test_a_gpu_on_which_triton_cannot_launch_is_reported_once(monkeypatch, caplog):
    launch = pytest.importorskip("mev_kernels.triton_base")
    monkeypatch.setattr(launch, "architecture_of", lambda _: "sm_90")
    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(launch.Launch, "run", Mock(side_effect=RuntimeError("Failed to find C compiler.\nMore")))
    obstacles = [launch.device_obstacle(torch.device("cuda", 77)) for _ in range(2)]
    assert obstacles == ["it cannot launch a kernel (Failed to find C compiler.)"] * 2
    assert len(caplog.messages) == 1
