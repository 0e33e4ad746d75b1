import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_kernels.window import MIN_WINDOW, plan_window, run_length, window_attention

FREQUENCIES = torch.tensor([1.0, 0.1], dtype=torch.float64)


def at_positions(x, positions):
    """RoPE on the first two pairs of x [F,P,H,d], by complex numbers."""
    angles = torch.nn.functional.pad(positions[:, None] * FREQUENCIES.to(x.device), (0, x.shape[-1] // 2 - 2))
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)[:, None, None]
    return torch.view_as_real(turned).flatten(-2)


def as_short_clips(q, k, v, frames):
    """Each query frame of one sample, in a clip of its own whose positions count from zero."""
    results, window = [], frames.shape[1]
    positions = torch.arange(window, device=q.device)
    for frame in range(len(q)):
        clip = frames[frame // run_length(window)]
        query = at_positions(q[frame][None], positions[clip == frame])[0]
        keys = at_positions(k[clip], positions).flatten(0, 1)
        weights = (torch.einsum("phd,khd->hpk", query, keys) / q.shape[-1] ** 0.5).softmax(-1)
        results.append(torch.einsum("hpk,khd->phd", weights, v[clip].flatten(0, 1)))
    return torch.cat(results)


@pytest.mark.parametrize(("count", "window"), [(6, 5), (23, 7), (30, 13), (47, 21)])
def test_each_frame_attends_as_in_a_clip_of_the_trained_length(count, window, device, monkeypatch):
    monkeypatch.setattr("mev_kernels.window._QUERIES_AT_ONCE", 20)
    frames = torch.arange(count, device=device)
    plan = plan_window(torch.stack([frames // 17 * 17, (frames >= 2) * 2]), window, FREQUENCIES)
    leaves = [torch.randn(2, count, 3, 2, 8, dtype=torch.float64, device=device, requires_grad=True) for _ in "qkv"]
    q, k, v = leaves

    def ours():
        rotated = (torch.stack([at_positions(sample, frames) for sample in x]) for x in (q, k))
        return window_attention(*(x.flatten(1, 2) for x in (*rotated, v)), plan)

    expected = torch.stack([as_short_clips(*sample) for sample in zip(q, k, v, plan.frames, strict=True)])
    grad = torch.randn_like(expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(), expected, atol=1e-6, rtol=0)
    for found, wanted in zip(*(torch.autograd.grad(out, leaves, grad) for out in (ours(), expected)), strict=True):
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(MIN_WINDOW, 21), st.integers(0, 230), st.integers(1, 90))
def test_a_frame_sees_its_neighbours_the_opening_and_its_event_s_start(window, extra, event_length):
    count, run = window + extra, run_length(window)
    starts = torch.arange(count) // event_length * event_length
    clips = plan_window(starts[None], window, FREQUENCIES).frames[0].tolist()
    for frame in range(count):
        clip = clips[frame // run]
        assert clip == sorted(set(clip)) and len(clip) == window
        assert {0, max(frame - 1, 0), frame, min(frame + 1, count - 1), int(starts[frame])} <= set(clip)


def test_a_window_too_small_for_its_anchors_is_refused():
    with pytest.raises(ValueError, match="from 5 frames"):
        plan_window(torch.zeros(1, 9, dtype=torch.long), 4, FREQUENCIES)
