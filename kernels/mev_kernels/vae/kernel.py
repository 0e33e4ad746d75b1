"""The Triton kernel and its launch. A program takes a few pixels of one video through all the frames."""

import triton
import triton.language as tl
from torch import Tensor

from mev_kernels.triton_base import Launch, cdiv, narrow, packed, span
from mev_kernels.vae.op import HISTORY, Unsummed

_ELEMENTS = 1024  # of a frame, for each program


def fused(x: Unsummed, history: Tensor | None, gain: Tensor | None, winograd: bool, keep: bool) -> list[Tensor]:
    batch, frames, height, width, channels = shape = x.shape
    first, *products = parts = [packed(part) for part in x.parts]
    bias, skip, gain = (None if t is None else packed(t) for t in (x.bias, x.skip, gain))
    changes = bool(products) or bias is not None or skip is not None
    total = first.new_empty(shape) if keep and changes else None
    counts = (min(frames + 2, 4), batch, cdiv(frames, 2)) if winograd else (1, batch, HISTORY + frames)
    inputs = None if history is None else first.new_empty(*counts, *shape[2:])
    # These three are switched at run time, so that fewer kernels are compiled. `first` stands in, and is not touched.
    optional = [value for t in (bias, skip, total) for value in (first if t is None else t, int(t is not None))]
    block = triton.next_power_of_2(channels)
    rows = _ELEMENTS // block
    sources = [*parts, parts[-1]][:4] if products else [first, None, None, None]
    arguments = *sources, *optional, gain, history, inputs, batch, frames, height * width
    options = {"WIDTH": channels, "BLOCK": block, "ROWS": rows, "WINOGRAD": winograd, "num_stages": 1}
    Launch(between_kernel, batch * cdiv(height * width, rows), arguments, options).run()
    x.become([first if total is None else total] if keep else [])
    return [] if inputs is None else list(inputs.unbind())


@triton.jit(do_not_specialize=["has_bias", "has_skip", "keep", "batch", "frames", "pixels"])
def between_kernel(
    m0: tl.tensor, m1: tl.tensor, m2: tl.tensor, m3: tl.tensor,
    bias: tl.tensor, has_bias: tl.tensor, skip: tl.tensor, has_skip: tl.tensor, total: tl.tensor, keep: tl.tensor,
    gain: tl.tensor, history: tl.tensor, inputs: tl.tensor, batch: tl.tensor, frames: tl.tensor, pixels: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, WINOGRAD: tl.constexpr,
) -> None:  # fmt: skip
    tiles, pairs = tl.cdiv(pixels, ROWS), tl.cdiv(frames, 2)
    sample, pixel = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], ROWS, BLOCK)  # so that all loads share one layout
    at, step = pixel.to(tl.int64) * WIDTH + channel, pixels.to(tl.int64) * WIDTH
    live = (pixel < pixels) & (channel < WIDTH)
    if history is not None:
        history += 2 * sample * step + at
        older, newer = _load(history, live), _load(history + step, live)
        if not WINOGRAD:
            inputs += sample * (frames + 2) * step + at
            _store(inputs, older, live)
            _store(inputs + step, newer, live)
    carried, tap = tl.zeros((ROWS, BLOCK), tl.float32), batch * pairs * step
    for frame in span(frames):
        in_frames, in_pairs = (sample * frames + frame) * step + at, (sample * pairs + frame // 2) * step + at
        if m1 is None:
            x = _load(m0 + in_frames, live)
        elif frame % 2 == 0:
            plus, minus = _load(m1 + in_pairs, live), _load(m2 + in_pairs, live)
            x, carried = _load(m0 + in_pairs, live) + plus + minus, plus - minus
        else:
            x = carried - _load(m3 + in_pairs, live)
        x += _load(bias + channel, live & (has_bias != 0)) + _load(skip + in_frames, live & (has_skip != 0))
        _store(total + in_frames, x, live & (keep != 0))
        if gain is not None:
            x *= tl.rsqrt(tl.maximum(tl.sum(x * x, 1), 1e-24))[:, None] * _load(gain + channel, live)
            x *= tl.sigmoid(x)
        if history is not None:
            if WINOGRAD:
                _store(inputs + frame % 2 * 3 * tap + in_pairs, older - x, live)
                if frame % 2 == 0:
                    _store(inputs + tap + in_pairs, newer + x, live)
                    _store(inputs + 2 * tap + in_pairs, x - newer, live)
            else:
                _store(inputs + (frame + 2) * step, x, live)
            older, newer = newer, x
    if history is not None:
        tl.debug_barrier()  # every thread has read the history
        _store(history, older, live)
        _store(history + step, newer, live)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask=mask)
