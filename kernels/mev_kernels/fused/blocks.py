"""Device functions that the kernels share. A row is one head of one token: HEAD_DIM adjacent numbers."""

import math

import triton
import triton.language as tl

from mev_kernels.rotation import BASE

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, as the hardware's exponential is
_LOG2_BASE = tl.constexpr(math.log2(BASE))
_SCAN = tl.constexpr(64)


def _interpreted_range(*bounds: tl.tensor) -> range:
    """Triton 3.6's interpreter cannot make a loop bound of a tensor under NumPy 2.4."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


span = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def _tile(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    # Only the tile's origin is 64-bit. Counting in rows proves alignment without specialising on any stride.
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
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounded to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        x = (x.to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a·b in float32, never through tf32."""
    if INTERPRETED:  # the interpreter would multiply bfloat16's bit patterns
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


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
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    return narrow(tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape), x.dtype)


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


@triton.jit
def probe_kernel(out: tl.tensor) -> None:
    """Launched once on each GPU, to learn whether Triton works there."""
    tl.store(out, 0.0)
