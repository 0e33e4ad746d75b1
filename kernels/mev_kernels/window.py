"""Self-attention in which each run of frames reads a fixed number of frames, so that cost follows the length.

A run's keys are gathered into a short clip of their own, and dense attention does the rest at its full speed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

ANCHORS = 2
MIN_WINDOW = ANCHORS + 3  # a frame and its two neighbours
_QUERIES_AT_ONCE = 2**15  # enough to fill a GPU, while the gathered keys stay small

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B,N,H,d]


class WindowPlan(NamedTuple):
    """What each of R runs of queries reads: W frames at consecutive positions, of which the first two are anchors."""

    frames: Tensor  # [B,R,W]
    cos: Tensor  # [B,R,2,r]: turns the first r pairs of an anchor's keys from its own position to its place here
    sin: Tensor
    num_frames: int
    extra: int = 0  # more frames after those, such as keyframes. Each has a run of its own, after the others


def run_length(window: int) -> int:
    """Frames that share their keys. Longer runs copy less, but give their outer frames less context."""
    return (window + 1) // 4


def plan_window(event_starts: Tensor, window: int, frequencies: Tensor, extra: Sequence[float] = ()) -> WindowPlan:
    """Give each run the `window` frames around it, with the earliest two replaced by the opening frame and by the
    start of its event. No query is then further from a key than in a clip of `window` frames.

    Args:
        event_starts: integer [B,F], the first frame of the event that plays in each frame.
        frequencies: [r], the radians for each frame of the rotary pairs that carry time, which come first in a head.
        extra: the positions of more frames that follow the F, such as keyframes. In each window that spans one, it
            takes the place of the frame furthest from the run. Its own queries read the window that it is in.
    """
    (batch, count), run = event_starts.shape, run_length(window)
    if not MIN_WINDOW <= window <= count:
        raise ValueError(f"A window takes from {MIN_WINDOW} frames to the video's {count}, not {window}.")
    firsts = torch.arange(0, count, run, device=event_starts.device)
    lowest = (firsts - (window - run + ANCHORS) // 2).clamp(0, count - window)
    places = (lowest[:, None] + torch.arange(window, device=firsts.device)).expand(batch, -1, -1)
    start, second = event_starts[:, firsts], places[..., 1]
    anchors = torch.stack([torch.zeros_like(start), torch.where((start > 0) & (start < second), start, second)], -1)
    precise = torch.float32 if anchors.is_mps else torch.float64  # Apple's GPUs have no float64
    angles = (places[..., :ANCHORS] - anchors)[..., None] * frequencies.to(precise).to(anchors.device)
    frames = torch.cat([anchors, places[..., ANCHORS:]], -1)
    for index, first in enumerate(range(0, count, run) if extra else ()):
        low, middle = min(max(first - (window - run + ANCHORS) // 2, 0), count - window), first + (run - 1) / 2
        spare = [slot for slot in range(ANCHORS, window) if not first <= low + slot < first + run]
        inside = [n for n, position in enumerate(extra) if low - 0.5 <= position <= low + window - 0.5]
        spare.sort(key=lambda slot: -abs(low + slot - middle))
        for slot, n in zip(spare, sorted(inside, key=lambda n: abs(extra[n] - middle)), strict=False):
            frames[:, index, slot] = count + n
    runs = [*range(len(firsts)), *(min(round(position), count - 1) // run for position in extra)]
    angles = angles[:, runs]
    return WindowPlan(frames[:, runs], angles.cos().float(), angles.sin().float(), count, len(extra))


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def window_attention(q: Tensor, k: Tensor, v: Tensor, plan: WindowPlan, attend: Attention = dense_attention) -> Tensor:
    """q, k and v are [B, F·P, H, d], frame-major, with RoPE already applied at each frame's own position."""
    (batch, runs, window), count = plan.frames.shape, plan.num_frames + plan.extra
    runs, size = runs - plan.extra, q.shape[1] // count
    queries, end = run_length(window) * size, plan.num_frames * size
    # Each gather's gradient is as large as k, so under autograd many small ones would take quadratic time.
    training = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    at_once = runs if training else max(1, _QUERIES_AT_ONCE // queries)
    whole = end // queries
    edges = sorted({*range(0, whole, at_once), whole, runs, runs + plan.extra})
    rows = plan.frames + count * torch.arange(batch, device=q.device)[:, None, None]
    k, v = (x.reshape(batch * count, size, *x.shape[2:]) for x in (k, v))

    results = []
    for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007 (the compiler cannot trace pairwise)
        index, clips = rows[:, first:stop].flatten(), batch * (stop - first)
        keys, values = (x.index_select(0, index).unflatten(0, (clips, window)) for x in (k, v))
        _move_anchors(keys, plan.cos[:, first:stop], plan.sin[:, first:stop])
        part = q[:, first * queries : min(stop * queries, end)] if first < runs else q[:, end:]
        attended = attend(part.reshape(clips, -1, *q.shape[2:]), keys.flatten(1, 2), values.flatten(1, 2))
        results.append(attended.reshape(part.shape))
    return torch.cat(results, 1)


def _move_anchors(keys: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, on keys [clips,W,P,H,d]."""
    cos, sin = (x.flatten(0, 1)[:, :, None, None] for x in (cos, sin))
    timed = keys[:, :ANCHORS, ..., : 2 * cos.shape[-1]]
    even, odd = timed.unflatten(-1, (-1, 2)).unbind(-1)
    timed.copy_(torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2))
