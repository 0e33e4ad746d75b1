"""Each back end against the float64 reference, on the output and every gradient."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_kernels.check import TOLERANCE, attend, ragged_problem, relative_errors

SHAPES = {
    "one_event": {"events": 1},
    "21_events": {"events": 21, "max_length": 5, "batch": 1, "heads": 1},
    "more_events_than_one_scan": {"events": 70, "max_length": 2, "batch": 1, "heads": 1, "frames": 1},
    "several_tiles": {"tokens_per_frame": 139, "max_length": 20, "batch": 1, "heads": 1, "trim": (70, 9)},
    "slice_of_later_frames": {"frames": 6, "tokens_per_frame": 9, "max_length": 7, "trim": (22, 10)},
    "slice_inside_one_frame": {"trim": (45, 30)},
    "no_rotation": {"rotation": False, "batch": 1},
    "tiny_frames": {"rotation": False, "frames": 9, "tokens_per_frame": 4, "max_length": 7, "trim": (3, 6)},
    "head_16": {"head_dim": 16, "batch": 1},
    "head_6": {"head_dim": 6, "batch": 1},
    "head_80": {"head_dim": 80, "batch": 1},
    "head_128": {"head_dim": 128, "batch": 1},
}
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
shapes = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 2),
        "frames": st.integers(1, 4),
        "tokens_per_frame": st.integers(1, 35),
        "events": st.integers(1, 4),
        "max_length": st.integers(2, 18),
        "heads": st.just(1),
        "rotation": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)


def assert_matches(problem, backend, timing=False):
    errors = relative_errors(problem, backend, timing)
    assert max(errors.values()) <= TOLERANCE[problem.q.dtype], errors


def results(problem, backend):
    q, k, v, bias = (x.detach().requires_grad_() for x in (*problem[:3], problem.bias))
    out = attend(problem._replace(q=q, k=k, v=v, bias=bias), backend)
    return out, *torch.autograd.grad(out.sum(), (q, k, v, bias))  # a sum's gradient has strides of zero


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_shapes(device, backend, shape):
    assert_matches(ragged_problem(device, torch.float32, **SHAPES[shape]), backend, timing=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(device, backend, dtype):
    assert_matches(ragged_problem(device, dtype, batch=1, tokens_per_frame=75, head_dim=128, trim=(3, 8)), backend)


@pytest.mark.parametrize("architecture", ["gfx90a", "sm_80", "sm_90"])
def test_each_architectures_tiles_in_the_interpreter(monkeypatch, device, architecture):
    launch = pytest.importorskip("mev_kernels.event.launch")
    if device != "cpu":
        pytest.skip("a GPU runs its own tiles in every other test")
    monkeypatch.setattr(launch, "architecture_of", lambda device: architecture)
    assert_matches(
        ragged_problem(device, torch.float16, batch=1, heads=1, tokens_per_frame=150, max_length=70), "triton"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_collapsed_text_padding(device, backend, dtype):
    problem = ragged_problem(device, dtype, batch=1, frames=1, tokens_per_frame=600, events=2, heads=1, rotation=False)
    lengths, bias = torch.tensor([[37, 1]], device=device), torch.tensor([[[0, math.log(475)]]], device=device)
    assert_matches(problem._replace(lengths=lengths, bias=bias), backend)


def test_bias_is_not_rounded_to_bfloat16(device, backend):
    problem = ragged_problem(device, torch.bfloat16, batch=1)
    assert_matches(problem._replace(bias=problem.bias + 200), backend)  # where bfloat16 has only whole numbers


def test_offsets_of_many_turns(device, backend):
    problem = ragged_problem(device, torch.float32, batch=1)
    # An angle of 500 is itself known only to 3e-5 in float32.
    assert max(relative_errors(problem._replace(offset=problem.offset * 50), backend).values()) < 1e-4


@pytest.mark.parametrize("layout", ["fused_projection", "reversed", "heads_first", "unaligned"])
def test_non_contiguous_inputs(device, backend, layout):
    restride = {
        "fused_projection": lambda x: torch.stack([x, x, x], -3).select(-3, 1) if x.ndim > 3 else x,
        "reversed": lambda x: x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim))),
        "heads_first": lambda x: x.transpose(-2, 1).contiguous().transpose(-2, 1),
        "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    }[layout]
    problem = ragged_problem(device, torch.float32, max_length=5)
    assert_matches(problem._make([*map(restride, problem[:6]), *problem[6:]]), backend)


def test_lengths_are_clamped_and_of_any_integer_type(device, backend):
    problem = ragged_problem(device, torch.float32, batch=1, max_length=5)
    lengths = torch.tensor([[99, problem.lengths[0, 1], -3]], dtype=torch.int16, device=device)
    assert torch.equal(attend(problem._replace(lengths=lengths), backend), attend(problem, backend))


def test_padding_and_unreached_frames_get_exact_zeros(device, backend):
    problem = ragged_problem(device, torch.float32, max_length=7)
    out, dq, dk, dv, dbias = results(problem, backend)
    assert not out[:, 21:42].any() and not dq[:, 21:42].any()
    padding = problem.k.isnan()
    assert not dk[padding].any() and not dv[padding].any()
    for actual, expected in zip((out, dq, dk, dv, dbias), results(problem, "reference"), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("missing", ["reach", "lengths", "events", "caption_tokens", "queries"])
def test_nothing_to_attend_to_gives_zeros(device, backend, missing):
    problem = ragged_problem(device, torch.float32, batch=1, heads=1, max_length=5)
    q, k, v, lengths, offset, bias = problem[:6]
    changes = {
        "reach": {"bias": bias - math.inf},
        "lengths": {"lengths": lengths * 0},
        "events": {
            "k": k[:, :0],
            "v": v[:, :0],
            "lengths": lengths[:, :0],
            "offset": offset[..., :0],
            "bias": bias[..., :0],
        },
        "caption_tokens": {"k": k[:, :, :0], "v": v[:, :, :0]},
        "queries": {"q": q[:, :0]},
    }[missing]
    for name in (backend, "reference"):
        assert not any(x.any() for x in results(problem._replace(**changes), name))


@quick
@given(shape=shapes, data=st.data())
def test_any_slice_matches_the_reference_and_the_whole(device, backend, shape, data):
    whole = ragged_problem(device, torch.float32, **shape)
    start = data.draw(st.integers(0, whole.q.shape[1] - 1))
    stop = data.draw(st.integers(start + 1, whole.q.shape[1]))
    part = whole._replace(q=whole.q[:, start:stop], token_offset=start)
    for actual, expected in zip(results(part, backend), results(part, "reference"), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(attend(part, backend), attend(whole, backend)[:, start:stop])


@quick
@given(shape=shapes, data=st.data())
def test_order_padding_and_other_samples_change_nothing(device, backend, shape, data):
    problem = ragged_problem(device, torch.float32, **shape)
    q, k, v, lengths, offset, bias = (x if x is None else x[-1:] for x in problem[:6])
    order = [*data.draw(st.permutations(range(shape["events"]))), 0]
    lengths = lengths[:, order]
    lengths[:, -1] = 0
    offset = offset if offset is None else offset[..., order]
    alone = problem._make([q, k[:, order], v[:, order], lengths, offset, bias[..., order], *problem[6:]])
    torch.testing.assert_close(attend(alone, backend), attend(problem, backend)[-1:])
