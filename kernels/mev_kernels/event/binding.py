"""`mev_wan.nn.ReRoPE.bind` as one kernel, where torch takes about a hundred. That class states the equations."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mev_kernels.triton_base import Launch, empty_like, registered, span

_COLUMNS = tl.constexpr(1024)
_INPUTS = "Tensor tokens, Tensor mask, Tensor spans, Tensor times, float length, bool window, float[] curve"


@triton.jit(
    do_not_specialize=["frames", "events", "max_length", "width", "span_width", "window"],
    do_not_specialize_on_alignment=["tokens_ptr", "mask_ptr", "spans_ptr", "times_ptr"],
)
def bind_kernel(
    tokens_ptr: tl.tensor, mask_ptr: tl.tensor, spans_ptr: tl.tensor, times_ptr: tl.tensor,
    packed_ptr: tl.tensor, lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor, presence_ptr: tl.tensor,
    frames: tl.int32, events: tl.int32, max_length: tl.int32, width: tl.int32, span_width: tl.int32,
    event_length: tl.float32, window: tl.int32,
    PLATEAU: tl.constexpr, FALL_OFF: tl.constexpr, REACH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program binds one frame, or packs one token. BLOCK holds all of a sample's frames, events or tokens."""
    dtype: tl.constexpr = bias_ptr.dtype.element_ty
    index, per_sample = tl.arange(0, BLOCK), frames + events * max_length
    sample, item = (tl.program_id(0) // per_sample).to(tl.int64), tl.program_id(0) % per_sample
    if item >= frames:
        caption, token = sample * events + (item - frames) // max_length, (item - frames) % max_length
        mask = tl.load(mask_ptr + caption * max_length + index, mask=index < max_length, other=0).to(tl.int32)
        count, source = tl.sum(mask), tl.sum((tl.cumsum(mask) <= token).to(tl.int32))
        tl.store(lengths_ptr + caption, count, mask=token == 0)
        for first in span(0, width, _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)
            row = tl.load(
                tokens_ptr + (caption * max_length + source) * width + column, (column < width) & (token < count), 0.0
            )
            tl.store(packed_ptr + (caption * max_length + token) * width + column, row, mask=column < width)
        return

    captions, valid = sample * events + index, index < 0
    for position in span(0, max_length):
        valid |= tl.load(mask_ptr + captions * max_length + position, mask=index < events, other=0) != 0
    start = tl.load(spans_ptr + captions * span_width, mask=valid, other=0.0).to(dtype)
    end = tl.load(spans_ptr + captions * span_width + 1, mask=valid, other=0.0).to(dtype)
    weight = tl.load(spans_ptr + captions * span_width + 2, mask=valid & (span_width > 2), other=1.0).to(dtype)
    now = tl.broadcast_to(tl.load(times_ptr + sample * frames + item).to(dtype), [BLOCK])
    length = tl.maximum(end - start, 1e-9)
    mean_length = tl.maximum(tl.sum(tl.where(valid, length, 0.0)), 1e-9) / tl.maximum(tl.sum(valid.to(dtype)), 1.0)

    delta, left = tl.minimum(tl.maximum((now - start) / length, 0.0), 1.0) - 0.5, tl.full([], -math.inf, dtype)
    for _ in span(0, 2 * events + 1):  # from each edge to the next
        right = tl.min(tl.minimum(tl.where(start > left, start, math.inf), tl.where(end > left, end, math.inf)))
        shortest = tl.min(tl.where(valid & (start <= left) & (right <= end), length, math.inf))
        before = tl.maximum(tl.minimum(right, start) - tl.maximum(left, now), 0.0)
        after = tl.maximum(tl.minimum(right, now) - tl.maximum(left, end), 0.0)
        delta, left = delta + (after - before) / tl.where(shortest < math.inf, shortest, mean_length), right

    times = tl.load(times_ptr + sample * frames + index, mask=index < frames, other=math.inf).to(dtype)
    middle, gaps, nearest = (start + end) * 0.5, tl.full([BLOCK], math.inf, dtype), tl.full([BLOCK], math.inf, dtype)
    for frame in span(0, frames):  # comparisons leave out a time that is NaN
        other = tl.load(times_ptr + sample * frames + frame).to(dtype)
        gaps = tl.where((other > times) & (other - times < gaps), other - times, gaps)
        nearest = tl.where(tl.abs(other - middle) < nearest, tl.abs(other - middle), nearest)
    spacing = tl.max(tl.where(gaps < math.inf, gaps, 0.0))
    short = (tl.abs(now - middle) == nearest) & (nearest < spacing) & (end - start < spacing)
    delta = tl.where(short, tl.minimum(tl.maximum(delta, -0.5), 0.5), delta)

    valid &= now == now
    fall = tl.maximum(tl.abs(delta) - PLATEAU, 0.0) / FALL_OFF
    bias = tl.where(window != 0, tl.where(tl.abs(delta) > REACH, -math.inf, -fall * fall / 2), 0.0)
    bias, cells = tl.where(valid, bias, -math.inf), (sample * frames + item) * events + index
    tl.store(offset_ptr + cells, tl.where(valid, event_length * delta, 0.0), mask=index < events)
    tl.store(bias_ptr + cells, bias + tl.log(weight), mask=index < events)
    presence = tl.exp(tl.minimum(tl.max(bias) + ((0.5 - PLATEAU) / FALL_OFF) ** 2 / 2, 0.0))
    tl.store(presence_ptr + sample * frames + item, presence)


@registered("bind", f"({_INPUTS}) -> Tensor[]")
def bind(
    tokens: Tensor, mask: Tensor, spans: Tensor, times: Tensor, length: float, window: bool, curve: list[float]
) -> list[Tensor]:
    """The fields of `BoundEvents`. `curve` is the bias's plateau, fall-off and reach."""
    (batch, events, max_length, width), frames = tokens.shape, times.shape[1]
    dtype = torch.float64 if torch.float64 in (spans.dtype, times.dtype) else torch.float32
    timing = (times.new_empty(batch, frames, *last, dtype=dtype) for last in ([events], [events], []))
    results = [empty_like(tokens), mask.new_empty(batch, events, dtype=torch.long), *timing]
    block = max(128, 1 << (max(frames, events, max_length) - 1).bit_length())
    inputs = (x.contiguous() for x in (tokens, mask, spans, times))
    arguments = *inputs, *results, frames, events, max_length, width, spans.shape[2], length, int(window), *curve
    Launch(bind_kernel, batch * (frames + events * max_length), arguments, {"BLOCK": block}).run()
    return results
