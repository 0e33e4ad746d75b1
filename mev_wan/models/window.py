"""A limit on how many latent frames self-attention reads, for videos longer than a model was trained on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_kernels.window import Attention, WindowPlan, plan_window, window_attention
from mev_wan.nn import EventCondition


class _Windowed(NamedTuple):
    plan: WindowPlan

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Attention) -> Tensor:
        return window_attention(q, k, v, self.plan, dense)


class TimeWindow(NamedTuple):
    """Pass it as `attention_kwargs={"window": …}`, and give both of guidance's passes the same one."""

    frames: int  # latent frames for each query, the two anchors included
    event_starts: Tensor | None = None  # [B,F]; without it the opening frame is the only anchor

    @classmethod
    def anchored(cls, frames: int, events: EventCondition | None, frame_times: Tensor | None) -> "TimeWindow":
        """Anchor each frame at the start of its event: the latest starter in an overlap, and none in a gap."""
        if events is None or frame_times is None:
            return cls(frames)
        start, end = events.spans.to(frame_times)[:, None, :, :2].unbind(-1)
        now, valid = frame_times[..., None], events.token_mask.any(-1).to(frame_times.device)
        playing = valid[:, None] & (start <= now) & (now < end)
        latest_start = torch.where(playing, start, -math.inf).amax(-1)
        return cls(frames, torch.searchsorted(frame_times.contiguous(), latest_start))

    def plan(self, model: Any, patches: Tensor, keyframes: Sequence[float] = ()) -> _Windowed | None:
        """None if the whole of patches [B,C,F,h,w] fits in the window, where attention is exact."""
        batch, count = len(patches), patches.shape[2] - len(keyframes)
        if count <= self.frames:
            return None
        starts = torch.zeros(batch, count, dtype=torch.long) if self.event_starts is None else self.event_starts
        starts = starts.to(patches.device).expand(batch, count)
        return _Windowed(plan_window(starts, self.frames, time_frequencies(model.rope), keyframes))


def time_frequencies(rope: Any) -> Tensor:
    """The radians for each latent frame of the pairs of Wan's RoPE that carry time, which come first in a head."""
    return 10000.0 ** -(torch.arange(0, rope.t_dim, 2, dtype=torch.float64) / rope.t_dim)
