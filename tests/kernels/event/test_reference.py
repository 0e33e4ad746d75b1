import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from mev_kernels import event_attention
from mev_kernels.check import attend, ragged_problem


def rotation_matrix(position, size):
    angles = [position * 10000 ** (-2 * i / size) for i in range(size // 2)]
    blocks = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
    return torch.block_diag(*torch.tensor(blocks, dtype=torch.float64))


def test_reference_equals_the_definition_one_query_at_a_time():
    problem = ragged_problem("cpu", torch.float64, tokens_per_frame=3, events=4, max_length=5, head_dim=8, trim=(2, 1))
    q, k, v, lengths, offset, bias, size, start = problem
    expected = torch.zeros_like(q)
    for b, n, h in itertools.product(*map(range, q.shape[:3])):
        f, total = (start + n) // size, 0
        for e in range(4):
            for s in range(lengths[b, e] if bias[b, f, e] > -math.inf else 0):
                key = rotation_matrix(-offset[b, f, e].item(), 8) @ k[b, e, s, h]
                weight = math.exp(q[b, n, h] @ key / math.sqrt(8) + bias[b, f, e])
                expected[b, n, h] += weight * v[b, e, s, h]
                total += weight
        expected[b, n, h] /= total or 1
    torch.testing.assert_close(attend(problem, "reference"), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("name", ["reference", "sdpa"])
def test_gradients_equal_finite_differences(name):
    problem = ragged_problem("cpu", torch.float64, batch=1, tokens_per_frame=2, max_length=3, heads=1, head_dim=4)
    leaves = [x.clone().requires_grad_() for x in (*problem[:3], problem.offset, problem.bias)]
    assert torch.autograd.gradcheck(lambda *x: event_attention(*x[:3], problem.lengths, *x[3:], name), leaves)


def test_one_key_with_a_bias_of_log_n_equals_n_copies_of_it():
    q, k, v = torch.randn(3, 1, 2, 40, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    k[:, :, 6:], v[:, :, 6:] = k[:, :, 5:6], v[:, :, 5:6]
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    k, v = (x.transpose(1, 2)[:, :10].unflatten(1, (2, 5)) for x in (k, v))
    bias = torch.tensor([[[0, math.log(35)]]], dtype=torch.float64)
    actual = event_attention(q.transpose(1, 2), k, v, torch.tensor([[5, 1]]), None, bias, "reference")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-13)
