"""ReRoPE: where each frame stands relative to each event, on a clock that gives all events one length."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from mev_wan.nn.condition import BoundEvents, EventCondition

# The bias, by distance from the event's middle in event lengths: flat, then a Gaussian fall, then out of reach.
PLATEAU = 0.35
FALL_OFF = 0.1
REACH = 1.0


class ReRoPE(nn.Module):
    """For frame f and event e, with L = `event_length`:

        inside e    δ = u − ½           u is the fraction of e that has passed
        outside e   δ = ±(½ + ∫dt/ℓ)    from e's nearer edge to f, negative before e
        offset = L·δ                    bias = −(max(0, |δ| − 0.35)/0.1)²/2, and −∞ past |δ| = 1

    ℓ(t) is the length of the shortest event playing at t, or the events' mean length in a gap. For back-to-back events
    the offset is MinT's. With `window=False` the bias is zero and the rotation works alone, as in the MEV paper.
    """

    def __init__(self, event_length: float = 8.0, window: bool = True) -> None:
        super().__init__()
        self.event_length = event_length
        self.window = window

    def forward(self, spans: Tensor, frame_times: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """`offset` and `bias` [B,F,E] for spans [B,E,2] and frame times [B,F] in seconds, and bool `valid` [B,E]."""
        if spans.shape != (*valid.shape, 2) or frame_times.ndim != 2 or len(frame_times) != len(spans):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (spans, frame_times, valid))
            raise ValueError(f"spans, frame_times and valid must be [B,E,2], [B,F] and [B,E], not {shapes}")
        dtype = torch.promote_types(torch.promote_types(spans.dtype, frame_times.dtype), torch.float32)
        start, end = spans.to(dtype).masked_fill(~valid[..., None], 0).unbind(-1)
        frame_times = frame_times.to(dtype)

        counts = [frame_times.shape[1], start.shape[1], end.shape[1]]
        now, at_start, at_end = _clock(torch.cat([frame_times, start, end], 1), start, end, valid).split(counts, 1)
        passed = ((frame_times[..., None] - start[:, None]) / _length(start, end)[:, None]).clamp(0, 1)
        before = (at_start[:, None] - now[..., None]).clamp(min=0)
        after = (now[..., None] - at_end[:, None]).clamp(min=0)
        delta = passed - 0.5 - before + after
        delta = torch.where(_nearest_frame_of_short_events(start, end, frame_times), delta.clamp(-0.5, 0.5), delta)

        padding = ~valid[:, None]
        return (self.event_length * delta).masked_fill(padding, 0), self._bias(delta).masked_fill(padding, -math.inf)

    def bind(self, events: EventCondition, frame_times: Tensor, extra_frames: int = 0) -> BoundEvents:
        """Frames may come in any order. One whose time is NaN is no part of the video, and sees no event.

        The last `extra_frames`, such as keyframes, are each bound alone, so they change no other frame's binding.
        """
        events = events.at_least_two()
        tokens, lengths = events.packed()
        if frame_times.ndim != 2 or not 0 <= extra_frames < frame_times.shape[1]:
            raise ValueError(f"frame_times must be [B,F] with F above {extra_frames}, not {list(frame_times.shape)}")
        valid = lengths > 0
        hidden = frame_times.isnan()[..., None] | ~valid[:, None]
        # Padding spans one second, so that a subclass may divide by an event's length.
        spans = events.spans[..., :2].where(valid[..., None], torch.arange(2, device=valid.device))
        times, extra = frame_times.split([frame_times.shape[1] - extra_frames, extra_frames], 1)
        # A time of NaN becomes the earliest time, since repeating a time changes no other frame's binding.
        earliest = times.nan_to_num(math.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        learns = not torch.compiler.is_compiling() and next(self.parameters(), None) is not None
        with _learning(frame_times.device) if learns else nullcontext():
            offset, bias = self(spans, times.where(times == times, earliest), valid)
            if extra_frames:
                spans, valid = (x.repeat_interleave(extra_frames, 0) for x in (spans, valid))
                alone = self(spans, extra.nan_to_num(0).reshape(-1, 1), valid)
                offset = torch.cat([offset, alone[0].reshape(*extra.shape, -1)], 1)
                bias = torch.cat([bias, alone[1].reshape(*extra.shape, -1)], 1)
            offset, bias = offset.masked_fill(hidden, 0), bias.masked_fill(hidden, -math.inf)
            # A softmax ignores a bias that all its keys share, so a gap's fade is applied to the residual itself.
            at_edge = self._bias(bias.new_full((), 0.5)).nan_to_num()
            presence = (bias.amax(-1) - at_edge).clamp(max=0).exp()
        if events.spans.shape[-1] > 2:  # an event's weight multiplies the attention to it, and fades nothing
            bias = bias + events.spans[..., 2].where(lengths > 0, 1)[:, None].to(bias.dtype).log()
        return BoundEvents(tokens, lengths, offset, bias, presence)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Like the times, weights stay float32 in a model that is cast to 16 bits."""
        return super()._apply(lambda x: x.to(y.device) if (y := fn(x)).element_size() == 2 else y, recurse)

    def _bias(self, delta: Tensor) -> Tensor:
        if not self.window:
            return torch.zeros_like(delta)
        fall = (delta.abs() - PLATEAU).clamp(min=0) / FALL_OFF
        return (-fall.square() / 2).masked_fill(delta.abs() > REACH, -math.inf)

    def extra_repr(self) -> str:
        return f"event_length={self.event_length}, window={self.window}"


@contextmanager
def _learning(device: torch.device) -> Iterator[None]:
    """Autocast would round times in a subclass's layers. And a weight that multiplies −∞ would get the gradient 0·∞, so
    the backward pass sees large numbers instead."""
    with torch.autocast(device.type, enabled=False), torch.autograd.graph.saved_tensors_hooks(_finite, lambda x: x):
        yield


def _finite(x: Tensor) -> Tensor:
    large = torch.finfo(x.dtype).max ** 0.5 if x.is_floating_point() else 0  # leaves room for a product
    return x.detach().nan_to_num(math.nan, large, -large)


def _length(start: Tensor, end: Tensor) -> Tensor:
    return (end - start).clamp(min=1e-9)


def _clock(times: Tensor, start: Tensor, end: Tensor, valid: Tensor) -> Tensor:
    """∫dt/ℓ(t) from the earliest edge to each of `times` [B,T]. ℓ is constant between one edge and the next."""
    length = _length(start, end)
    mean_length = (length * valid).sum(1, keepdim=True).clamp(min=1e-9) / valid.sum(1, keepdim=True).clamp(min=1)
    edges = torch.cat([start, end], 1).sort(1).values
    left, right = edges[:, :-1, None], edges[:, 1:, None]
    playing = valid[:, None] & (start[:, None] <= left) & (right <= end[:, None])  # [B,2E−1,E]
    shortest = torch.where(playing, length[:, None], math.inf).amin(-1)
    pace = torch.where(playing.any(-1), shortest, mean_length)
    within = ((times[:, None].clamp(left, right) - left) / pace[..., None]).sum(1)
    beyond = times - times.clamp(edges[:, :1], edges[:, -1:])
    return within + beyond / mean_length


def _nearest_frame_of_short_events(start: Tensor, end: Tensor, frame_times: Tensor) -> Tensor:
    """Bool [B,F,E]. An event that falls between two frames counts its nearest as inside it, and so is never lost."""
    in_order = frame_times.sort(1).values
    spacing = in_order.diff(dim=1, prepend=in_order[:, :1]).amax(1)[:, None, None]
    distance = (frame_times[..., None] - (start + end)[:, None] / 2).abs()
    return (distance == distance.amin(1, keepdim=True)) & (distance < spacing) & ((end - start)[:, None] < spacing)
