"""The portable path's cost, and the form that it takes on a GPU."""

import pytest
import torch

from mev_kernels.check import TOLERANCE, attend, ragged_problem, relative_errors
from mev_kernels.event import by_frame, op
from mev_kernels.event.portable import FoldedBackend


@pytest.fixture
def public_sdpa(monkeypatch):
    """Makes the CPU take the GPU's route."""
    monkeypatch.setattr(op, "CpuBackend", FoldedBackend)


@pytest.mark.parametrize("events", [5, 21])
def test_only_keys_in_reach_are_gathered(events):
    problem = ragged_problem("cpu", torch.float32, frames=21, events=events, max_length=8, rotation=False)
    near = (torch.arange(21)[:, None] * events // 21 - torch.arange(events)).abs() <= 1
    problem = problem._replace(lengths=torch.full((2, events), 6), bias=near.log().expand(2, -1, -1))
    masks = []

    def spy(q, k, v, mask, scale):
        masks.append(mask)
        return q

    FoldedBackend(spy).forward(problem)
    (mask,) = masks
    assert mask.shape == (2 * 21, 2, 21, 32)  # three captions of six tokens, rounded up to a multiple of 16
    assert mask.stride()[1:] == (0, 0, 1)  # one row of biases serves all heads and queries
    assert mask.stride(0) % 8 == 0  # as xformers demands


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rotation", [False, True])
def test_large_frames_on_the_cpu_go_one_at_a_time_with_their_own_keys(dtype, rotation, monkeypatch):
    monkeypatch.setattr(by_frame, "_LARGE_FRAME", 0)
    monkeypatch.setattr(by_frame, "_QUERIES_AT_ONCE", 32)
    monkeypatch.setattr(op, "CpuBackend", None)
    problem = ragged_problem("cpu", dtype, frames=6, tokens_per_frame=50, rotation=rotation, trim=(4, 30))
    problem.bias[:, 3] = problem.bias[:, 2] + 1  # the same captions twice, at other offsets
    if rotation:
        problem.offset[:, 3] = problem.offset[:, 2] + 1
    assert max(relative_errors(problem, "sdpa", timing=True).values()) <= TOLERANCE[dtype]
    reached = (problem.bias.isfinite() * problem.lengths[:, None]).sum(-1).flatten().tolist()
    assert 0 in reached and [len(f.bias) for f in by_frame._frames(problem)] == [n + -n % 8 for n in reached]


@pytest.mark.usefixtures("public_sdpa")
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_public_sdpa_matches_the_reference(device, dtype):
    errors = relative_errors(ragged_problem(device, dtype, events=5, trim=(4, 30)), "sdpa", timing=True)
    assert max(errors.values()) <= TOLERANCE[dtype], errors


@pytest.mark.usefixtures("public_sdpa")
def test_a_bfloat16_mask_keeps_the_whole_bias(device):
    # The scores of -40.1 and 0 are undone by biases of 0 and -40.1, which bfloat16 would round to -40.
    problem = ragged_problem(device, torch.bfloat16, batch=1, frames=1, events=2, max_length=1, head_dim=16)
    q, k, v = (torch.zeros_like(x) for x in problem[:3])
    q[..., :2], k[0, 0, ..., 0], k[0, 0, ..., 1], v[0, 0] = 4, -40, -0.1, 1
    bias = torch.tensor([[[0, -40.1]]], device=device)
    out = attend(problem._replace(q=q, k=k, v=v, offset=None, bias=bias), "sdpa")
    torch.testing.assert_close(out, torch.full_like(out, 0.5), rtol=0, atol=0.004)
