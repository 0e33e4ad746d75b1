"""Other ways to bind events to frames, for comparison with ReRoPE. They differ from it only in offset and bias."""

import math

import torch
from torch import Tensor

from mev_wan.nn.rerope import ReRoPE


class HardMask(ReRoPE):
    """A frame sees the events that it lies in and no others. Nothing rotates."""

    def __init__(self) -> None:
        super().__init__(event_length=0.0)

    def _bias(self, delta: Tensor) -> Tensor:
        return torch.zeros_like(delta).masked_fill(delta.abs() > 0.5, -math.inf)


class PlainRoPE(ReRoPE):
    """The offset is the time from an event's middle, in Wan's latent frames, whatever the event's length."""

    def __init__(self, positions_a_second: float = 4.0) -> None:
        super().__init__(window=False)
        self.positions_a_second = positions_a_second

    def forward(self, spans: Tensor, frame_times: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        _, bias = super().forward(spans, frame_times, valid)
        seconds = frame_times.to(bias.dtype)[..., None] - spans.to(bias.dtype).mean(-1)[:, None]
        return (self.positions_a_second * seconds).masked_fill(~valid[:, None], 0), bias


class PromptRelay(ReRoPE):
    """Prompt Relay's penalty (arXiv 2604.10030), in latent frames: for an event of L frames whose middle is d away,

        bias = −max(0, d − (L/2 − margin))² / 2σ²

    Nothing rotates. The defaults are those of its authors' code for Wan.
    """

    def __init__(self, sigma: float = 0.932, margin: float = 2.0, frames_a_second: float = 4.0) -> None:
        super().__init__(event_length=0.0)
        self.sigma, self.margin, self.frames_a_second = sigma, margin, frames_a_second

    def forward(self, spans: Tensor, frame_times: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        start, end = (self.frames_a_second * spans[:, None]).unbind(-1)
        distance = (self.frames_a_second * frame_times[..., None] - (start + end) / 2).abs()
        bias = -(distance - ((end - start) / 2 - self.margin)).relu().square() / (2 * self.sigma**2)
        return torch.zeros_like(bias), bias.masked_fill(~valid[:, None], -math.inf)
