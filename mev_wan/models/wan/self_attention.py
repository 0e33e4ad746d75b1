"""Which self-attention a pass uses. A new kind is a class with `plan`, and a case in `choose_self_attention`."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from mev_kernels.window import Attention
from mev_wan.models.settings import Settings
from mev_wan.models.window import TimeWindow
from mev_wan.nn import EventCondition


class Attend(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Attention) -> Tensor:
        """For [B,N,H,d] after the norms and RoPE. `dense` is ordinary attention, on the user's back end."""


class SelfAttention(Protocol):
    def plan(self, model: Any, patches: Tensor, keyframes: Sequence[float]) -> Attend | None:
        """Once a pass, for the embedded video [B,C,F,h,w]: what every block calls, or None for dense attention.

        The last frames are keyframes, at these positions among the others.
        """


def choose_self_attention(
    model: Any, settings: Settings, frames: int, events: EventCondition | None, frame_times: Tensor | None
) -> tuple[SelfAttention | None, dict[str, Any]]:
    """For a video of `frames` latent frames, with what its record says of the choice. None is dense."""
    if (window := settings.window_for(frames)) is None:
        return None, {}
    return TimeWindow.anchored(window, events, frame_times), {"self_attention": "windowed", "window": window}
