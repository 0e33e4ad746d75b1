"""The forward kernels. They read blocks where they lie, so tokens are never reordered.

A frame's size is a constant, because dividing by a variable would slow the inner loop. A new length compiles nothing.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from mev_kernels.triton_base import dot, narrow, span


class _Members(NamedTuple):
    first: tl.tensor  # the token at the block's corner
    distance: tl.tensor  # of each token from that one
    real: tl.tensor  # which of them lie within the block and the grid
    mask: tl.tensor  # likewise, for each channel


@triton.jit(do_not_specialize=["heads", "count", "key_count", "top", "frames"])
def attention_kernel(
    q_ptr: tl.tensor, q_batch: tl.int64, q_step: tl.tensor, k_in: tl.tensor, k_batch: tl.int64, k_step: tl.tensor,
    v_in: tl.tensor, v_batch: tl.int64, v_step: tl.tensor, out_ptr: tl.tensor, out_batch: tl.int64, out_step: tl.tensor,
    kept_ptr: tl.tensor, added_ptr: tl.tensor, factor_ptr: tl.tensor,
    heads: tl.int32, count: tl.int32, key_count: tl.int32, top: tl.int32, frames: tl.int32,
    FRAME: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DESCRIBED_AXES: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax of one block of queries, or BLOCK_M of them, over its `top` blocks of keys."""
    query_parts: tl.constexpr = (QUERIES[0] * QUERIES[1] * QUERIES[2] + BLOCK_M - 1) // BLOCK_M
    key_parts: tl.constexpr = (KEYS[0] * KEYS[1] * KEYS[2] + BLOCK_N - 1) // BLOCK_N
    place = tl.program_id(0) // query_parts  # blocks vary fastest, so that one head's keys stay in the cache
    sample, column = place // count // heads, place // count % heads * HEAD_DIM
    own = _members(place % count, tl.program_id(0) % query_parts, frames, FRAME, QUERIES, BLOCK_M, HEAD_DIM, BLOCK_D)
    q = tl.load(_rows(q_ptr, sample * q_batch + column, q_step, own), own.mask, 0.0)
    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, since a step may meet no key
    mass, out = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)

    scale: tl.constexpr = 1.4426950408889634 * HEAD_DIM**-0.5  # in base 2, as the hardware's exponential is
    for step in span(0, top * key_parts):
        block = tl.load(kept_ptr + place.to(tl.int64) * top + step // key_parts)
        block = tl.where((block >= 0) & (block < key_count), block, key_count).to(tl.int32)  # past the last frame
        keys = _members(block, step % key_parts, frames, FRAME, KEYS, BLOCK_N, HEAD_DIM, BLOCK_D)
        if DESCRIBED_AXES:  # descriptors read zeros beyond the grid
            t, y, x = _corner(block, FRAME, KEYS)
            corner = (sample, t, y, x, column) if DESCRIBED_AXES == 3 else (sample, t, column)
            k, v = tl.reshape(k_in.load(corner), (BLOCK_N, BLOCK_D)), tl.reshape(v_in.load(corner), (BLOCK_N, BLOCK_D))
        else:
            k = tl.load(_rows(k_in, sample * k_batch + column, k_step, keys), keys.mask, 0.0)
            v = tl.load(_rows(v_in, sample * v_batch + column, v_step, keys), keys.mask, 0.0)
        scores = tl.where(keys.real[None, :], dot(q, tl.trans(k)), -math.inf)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        out = dot(narrow(weights, v.dtype), v, out * decay[:, None])
        peak = new_peak

    out *= (1 / tl.where(mass == 0, 1.0, mass))[:, None]
    if added_ptr is not None:
        channels = tl.arange(0, BLOCK_D)[None, :]
        factor = tl.load(factor_ptr + place.to(tl.int64) * HEAD_DIM + channels, channels < HEAD_DIM).to(tl.float32)
        out += tl.load(_rows(added_ptr, sample * out_batch + column, out_step, own), own.mask).to(tl.float32) * factor
    tl.store(_rows(out_ptr, sample * out_batch + column, out_step, own), narrow(out, q.dtype), own.mask)


@triton.jit(do_not_specialize=["heads", "count", "frames"])
def pool_kernel(
    x_ptr: tl.tensor, x_batch: tl.int64, x_step: tl.tensor, mean_ptr: tl.tensor,
    heads: tl.int32, count: tl.int32, frames: tl.int32,
    FRAME: tl.constexpr, SHAPE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    program, channels = tl.program_id(0), tl.arange(0, BLOCK_D)  # heads vary fastest: they are adjacent in memory
    sample, block, head = program // heads // count, program // heads % count, program % heads
    own = _members(block, 0, frames, FRAME, SHAPE, BLOCK_N, HEAD_DIM, BLOCK_D)
    x = tl.load(_rows(x_ptr, sample * x_batch + head * HEAD_DIM, x_step, own), own.mask, 0.0)
    mean_ptr += ((sample * heads + head) * count + block).to(tl.int64) * HEAD_DIM
    tl.store(mean_ptr + channels, tl.sum(x.to(tl.float32), 0) / tl.sum(own.real.to(tl.float32)), channels < HEAD_DIM)


@triton.jit
def _corner(block: tl.tensor, FRAME: tl.constexpr, SHAPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    down: tl.constexpr = (FRAME[0] + SHAPE[1] - 1) // SHAPE[1]
    across: tl.constexpr = (FRAME[1] + SHAPE[2] - 1) // SHAPE[2]
    return block // (down * across) * SHAPE[0], block // across % down * SHAPE[1], block % across * SHAPE[2]


@triton.jit
def _members(
    block: tl.tensor, part: tl.tensor, frames: tl.tensor,
    FRAME: tl.constexpr, SHAPE: tl.constexpr, SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> _Members:  # fmt: skip
    t, y, x = _corner(block, FRAME, SHAPE)
    index = part * SIZE + tl.arange(0, SIZE)
    dt, dy, dx = index // (SHAPE[1] * SHAPE[2]), index // SHAPE[2] % SHAPE[1], index % SHAPE[2]
    real = (dt < tl.minimum(frames - t, SHAPE[0])) & (dy < FRAME[0] - y) & (dx < FRAME[1] - x)
    mask = real[:, None] & (tl.arange(0, BLOCK_D)[None, :] < HEAD_DIM)
    return _Members((t * FRAME[0] + y) * FRAME[1] + x, (dt * FRAME[0] + dy) * FRAME[1] + dx, real, mask)


@triton.jit
def _rows(ptr: tl.tensor, origin: tl.tensor, step: tl.tensor, members: _Members) -> tl.tensor:
    """Pointers to one head of `members`. Only the block's first address is 64-bit."""
    channels = tl.arange(0, members.mask.shape[1])[None, :]
    return ptr + (origin + members.first.to(tl.int64) * step) + (members.distance[:, None] * step + channels)
