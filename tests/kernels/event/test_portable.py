"""The portable path's cost, and the form that it takes on a GPU."""

import pytest
import torch

from mev_kernels.check import TOLERANCE, attend, ragged_problem, relative_errors
from mev_kernels.event import op
from mev_kernels.event.portable import FoldedBackend, MaskedAttention, torch_sdpa


@pytest.fixture
def public_sdpa(monkeypatch):
    """Makes the CPU take the GPU's route."""
    monkeypatch.setattr(op, "CpuAttention", lambda: MaskedAttention(torch_sdpa))


@pytest.mark.parametrize("events", [5, 21])
def test_only_keys_in_reach_are_gathered(events):
    problem = ragged_problem("cpu", torch.float32, frames=21, events=events, max_length=8, rotation=False)
    near = (torch.arange(21)[:, None] * events // 21 - torch.arange(events)).abs() <= 1
    problem = problem._replace(lengths=torch.full((2, events), 6), bias=near.log().expand(2, -1, -1))
    masks = []

    def spy(q, k, v, mask, scale):
        masks.append(mask)
        return q

    FoldedBackend(MaskedAttention(spy)).forward(problem)
    (mask,) = masks
    assert mask.shape == (2 * 21, 2, 21, 3 * 6 + 1)
    assert mask.stride()[1:] == (0, 0, 1)  # one row of biases serves all heads and queries
    assert mask.stride(0) % 8 == 0  # as xformers demands


@pytest.mark.usefixtures("public_sdpa")
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_public_sdpa_matches_the_reference(device, dtype):
    errors = relative_errors(ragged_problem(device, dtype, trim=(4, 30)), "sdpa")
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
