"""The fused forward and backward passes.

Each query tile lies in one frame, so an event's offset and bias are scalars for it. The rotation goes on the
keys, which are few. All three kernels begin with the same arguments; q's two strides are in rows.
A row is one head of one token: HEAD_DIM adjacent numbers.
"""

import math

import triton
import triton.language as tl

from mev_kernels.event.reference import BASE
from mev_kernels.triton_base import dot, narrow, rotate, span

LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, as the hardware's exponential is
_LOG2_BASE = tl.constexpr(math.log2(BASE))
_SCAN = tl.constexpr(64)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_kernel = triton.jit(
    do_not_specialize=[
        "q_batch_stride", "q_token_stride", "tokens", "heads", "frames", "events", "max_length", "frame_size",
        "token_offset", "splits",
    ],
    do_not_specialize_on_alignment=["lengths_ptr", "offset_ptr", "bias_ptr", "lse_ptr", "delta_ptr"],
)  # fmt: skip


@_kernel
def forward_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor,
    q_batch_stride: tl.int64, q_token_stride: tl.int32, tokens: tl.int32, heads: tl.int32,
    frames: tl.int32, events: tl.int32, max_length: tl.int32, frame_size: tl.int32, token_offset: tl.int32,
    out_ptr: tl.tensor, lse_ptr: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax over the events in reach. It reads q once, and writes out and a base-2 lse once."""
    sample, head, frame, start, count = query_tile(tokens, heads, frame_size, token_offset, BLOCK_M)
    q_row = sample * q_batch_stride + start * q_token_stride + head
    q = load_rows(q_ptr, q_row, q_token_stride, count, BLOCK_M, HEAD_DIM, BLOCK_D)
    peak = tl.full([BLOCK_M], -math.inf, tl.float32)
    mass = tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    cell = (sample * frames + frame) * events
    first, stop = reach(bias_ptr + cell, 1, events)
    for event in span(first, stop):
        bias = tl.load(bias_ptr + cell + event) * LOG2_E
        if bias != -math.inf:
            length = caption_length(lengths_ptr + sample * events + event, max_length)
            if offset_ptr is not None:
                cos, sin = phase(-tl.load(offset_ptr + cell + event), HEAD_DIM, BLOCK_D)
            for key in span(0, length, BLOCK_N):
                k_row = ((sample * events + event) * max_length + key) * heads + head
                k = load_rows(k_ptr, k_row, heads, length - key, BLOCK_N, HEAD_DIM, BLOCK_D)
                v = load_rows(v_ptr, k_row, heads, length - key, BLOCK_N, HEAD_DIM, BLOCK_D)
                if offset_ptr is not None:
                    k = rotate(k, cos, sin)
                key_bias = tl.where(tl.arange(0, BLOCK_N) < length - key, bias, -math.inf)
                scores = dot(q, tl.trans(k)) * (LOG2_E * HEAD_DIM**-0.5) + key_bias[None, :]
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                mass = mass * decay + tl.sum(weights, 1)
                out = dot(narrow(weights, v.dtype), v, out * decay[:, None])
                peak = new_peak

    mass = tl.where(mass == 0, 1.0, mass)  # a frame that reaches no key
    row, index = (sample * tokens + start) * heads + head, tl.arange(0, BLOCK_M)
    store_rows(out_ptr, row, heads, count, out * (1 / mass)[:, None], HEAD_DIM)
    tl.store(lse_ptr + row + index * heads, peak + tl.log2(mass), mask=index < count)


@_kernel
def query_grad_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor,
    q_batch_stride: tl.int64, q_token_stride: tl.int32, tokens: tl.int32, heads: tl.int32,
    frames: tl.int32, events: tl.int32, max_length: tl.int32, frame_size: tl.int32, token_offset: tl.int32,
    grad_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor, delta_ptr: tl.tensor, dq_ptr: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """dq, and delta = grad·out for the kernel below."""
    sample, head, frame, start, count = query_tile(tokens, heads, frame_size, token_offset, BLOCK_M)
    row, index = (sample * tokens + start) * heads + head, tl.arange(0, BLOCK_M)
    grad = load_rows(grad_ptr, row, heads, count, BLOCK_M, HEAD_DIM, BLOCK_D)
    out = load_rows(out_ptr, row, heads, count, BLOCK_M, HEAD_DIM, BLOCK_D)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(delta_ptr + row + index * heads, delta, mask=index < count)
    lse = tl.load(lse_ptr + row + index * heads, mask=index < count, other=math.inf)
    q_row = sample * q_batch_stride + start * q_token_stride + head
    q = load_rows(q_ptr, q_row, q_token_stride, count, BLOCK_M, HEAD_DIM, BLOCK_D)
    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    cell = (sample * frames + frame) * events
    first, stop = reach(bias_ptr + cell, 1, events)
    for event in span(first, stop):
        bias = tl.load(bias_ptr + cell + event) * LOG2_E
        if bias != -math.inf:
            length = caption_length(lengths_ptr + sample * events + event, max_length)
            if offset_ptr is not None:
                cos, sin = phase(-tl.load(offset_ptr + cell + event), HEAD_DIM, BLOCK_D)
            for key in span(0, length, BLOCK_N):
                k_row = ((sample * events + event) * max_length + key) * heads + head
                k = load_rows(k_ptr, k_row, heads, length - key, BLOCK_N, HEAD_DIM, BLOCK_D)
                v = load_rows(v_ptr, k_row, heads, length - key, BLOCK_N, HEAD_DIM, BLOCK_D)
                if offset_ptr is not None:
                    k = rotate(k, cos, sin)
                key_bias = tl.where(tl.arange(0, BLOCK_N) < length - key, bias, -math.inf)
                scores = dot(q, tl.trans(k)) * (LOG2_E * HEAD_DIM**-0.5) + key_bias[None, :]
                dscores = tl.exp2(scores - lse[:, None]) * (dot(grad, tl.trans(v)) - delta[:, None])
                dq = dot(narrow(dscores, k.dtype), k, dq)

    store_rows(dq_ptr, row, heads, count, dq * HEAD_DIM**-0.5, HEAD_DIM)


@_kernel
def key_grad_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor,
    q_batch_stride: tl.int64, q_token_stride: tl.int32, tokens: tl.int32, heads: tl.int32,
    frames: tl.int32, events: tl.int32, max_length: tl.int32, frame_size: tl.int32, token_offset: tl.int32,
    grad_ptr: tl.tensor, lse_ptr: tl.tensor, delta_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    splits: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One block of keys against one of `splits` equal shares of the queries that reach it.

    Many queries reduce into few keys, so the shares supply the parallelism. Each writes its own float32 part of
    dk and dv, [B,E,splits,S,H,d]: with no atomics, the sum is the same in every run.
    """
    program, blocks = tl.program_id(0), tl.cdiv(max_length, BLOCK_N)
    key, head = program % blocks * BLOCK_N, program // blocks % heads  # neighbours share queries, through the cache
    part = (program // blocks // heads).to(tl.int64)
    split, caption = (part % splits).to(tl.int32), part // splits
    sample, event = caption // events, caption % events
    count = caption_length(lengths_ptr + caption, max_length) - key
    k_row = (caption * max_length + key) * heads + head
    v = load_rows(v_ptr, k_row, heads, count, BLOCK_N, HEAD_DIM, BLOCK_D)
    dk = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)

    cell = sample * frames * events + event
    first, stop = reach(bias_ptr + cell, events, tl.where(count > 0, frames, 0))
    begin = tl.maximum(first * frame_size - token_offset, 0)
    end = tl.minimum(stop * frame_size - token_offset, tokens)
    share = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_M) * BLOCK_M
    begin += split * share
    end = tl.minimum(begin + share, end)
    for frame in span((token_offset + begin) // frame_size, tl.cdiv(token_offset + end, frame_size)):
        bias = tl.load(bias_ptr + cell + frame * events) * LOG2_E
        if bias != -math.inf:
            k = load_rows(k_ptr, k_row, heads, count, BLOCK_N, HEAD_DIM, BLOCK_D)
            if offset_ptr is not None:
                # dk is rotated with the keys and back afterwards, so it needs no second accumulator.
                cos, sin = phase(-tl.load(offset_ptr + cell + frame * events), HEAD_DIM, BLOCK_D)
                k, dk = rotate(k, cos, sin), rotate(dk, cos, sin)
            key_bias = tl.where(tl.arange(0, BLOCK_N) < count, bias, -math.inf)
            frame_end = tl.minimum((frame + 1) * frame_size - token_offset, end)
            for start in span(tl.maximum(frame * frame_size - token_offset, begin), frame_end, BLOCK_M):
                row, index = (sample * tokens + start) * heads + head, tl.arange(0, BLOCK_M)
                q_row = sample * q_batch_stride + tl.cast(start, tl.int64) * q_token_stride + head
                q = load_rows(q_ptr, q_row, q_token_stride, frame_end - start, BLOCK_M, HEAD_DIM, BLOCK_D)
                grad = load_rows(grad_ptr, row, heads, frame_end - start, BLOCK_M, HEAD_DIM, BLOCK_D)
                lse = tl.load(lse_ptr + row + index * heads, mask=index < frame_end - start, other=math.inf)
                delta = tl.load(delta_ptr + row + index * heads, mask=index < frame_end - start, other=0.0)
                scores = dot(k, tl.trans(q)) * (LOG2_E * HEAD_DIM**-0.5) + key_bias[:, None]
                weights = tl.exp2(scores - lse[None, :])
                dv = dot(narrow(weights, grad.dtype), grad, dv)
                dscores = weights * (dot(v, tl.trans(grad)) - delta[None, :])
                dk = dot(narrow(dscores, q.dtype), q, dk)
            if offset_ptr is not None:
                dk = rotate(dk, cos, -sin)

    part_row = (part * max_length + key) * heads + head
    store_rows(dk_ptr, part_row, heads, max_length - key, dk * HEAD_DIM**-0.5, HEAD_DIM)
    store_rows(dv_ptr, part_row, heads, max_length - key, dv, HEAD_DIM)


@triton.jit
def _tile(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    # Only the tile's origin is 64-bit. Strides count whole rows, so the compiler knows that each is aligned.
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    return ptr + row * HEAD_DIM + (rows * step * HEAD_DIM + columns), (rows < count) & (columns < HEAD_DIM)


@triton.jit
def load_rows(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows `row`, `row + step`, ... as a [ROWS, BLOCK_D] tile that is zero after the first `count`."""
    pointers, mask = _tile(ptr, row, step, count, ROWS, HEAD_DIM, BLOCK_D)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor, x: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    pointers, mask = _tile(ptr, row, step, count, x.shape[0], HEAD_DIM, x.shape[1])
    tl.store(pointers, narrow(x, ptr.dtype.element_ty), mask=mask)


@triton.jit
def phase(position: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cosine and sine of each pair's angle: one row serves a whole event, however many tokens it has."""
    turns = position * (0.5 / math.pi) * tl.exp2(tl.arange(0, BLOCK_D // 2) * (-2.0 * _LOG2_BASE / HEAD_DIM))
    # Taylor series of the half angle, within ±π/2, reach float32's precision with no branch. tl.sin and tl.cos
    # bring a slow path for huge angles, and on NVIDIA a stack frame for it.
    half = (turns - tl.floor(turns + 0.5)) * math.pi
    square = half * half
    cos, sinc = 1.0, 1.0
    for n in tl.static_range(12, 0, -2):
        cos = 1 - square * cos * (1 / (n * (n - 1)))
        sinc = 1 - square * sinc * (1 / (n * (n + 1)))
    sin = half * sinc
    return (cos * cos - sin * sin)[None, :], (2 * sin * cos)[None, :]


@triton.jit
def reach(bias_ptr: tl.tensor, step: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range that holds all of `count` biases that are not −∞, so that loops need not visit the rest."""
    first, stop = count, count * 0
    for start in span(0, count, _SCAN):
        index = start + tl.arange(0, _SCAN)
        live = tl.load(bias_ptr + index * step, mask=index < count, other=-math.inf) != -math.inf
        first = tl.minimum(first, tl.min(tl.where(live, index, count)))
        stop = tl.maximum(stop, tl.max(tl.where(live, index + 1, 0)))
    return first, stop


@triton.jit
def caption_length(length_ptr: tl.tensor, max_length: tl.tensor) -> tl.tensor:
    """Clamped, since checking lengths on the host would wait for the device."""
    return tl.minimum(tl.maximum(tl.load(length_ptr), 0), max_length).to(tl.int32)


@triton.jit
def query_tile(
    tokens: tl.tensor, heads: tl.tensor, frame_size: tl.tensor, token_offset: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's sample, head, frame, first token and number of tokens. No tile crosses a frame's edge."""
    first_frame = token_offset // frame_size
    frames = (token_offset + tokens - 1) // frame_size - first_frame + 1
    tiles = tl.cdiv(tl.minimum(frame_size, tokens), BLOCK_M)
    program = tl.program_id(0)  # heads vary fastest, so that neighbours read adjacent memory
    head, tile, group = program % heads, program // heads % tiles, program // heads // tiles
    frame = first_frame + group % frames
    start = tl.maximum(frame * frame_size - token_offset, 0) + tile * BLOCK_M
    stop = tl.minimum((frame + 1) * frame_size - token_offset, tokens)
    return (group // frames).to(tl.int64), head, frame, start.to(tl.int64), stop - start
