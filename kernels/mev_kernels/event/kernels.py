"""The fused forward and backward passes.

A run is consecutive queries of one frame. Its keys in reach are first packed and rotated, so the attention kernels know
nothing of events. A row is one head of one token: HEAD_DIM adjacent numbers. For each run there are:

    packed [H,2,slots,d]    its keys and values, which the backward pass replaces with their gradients
    key_bias [slots]        in base 2, as all scores are, since the hardware's exponential is
    runs [4]                its first query in the whole batch, its queries, its keys, and the queries left to stream
"""

import math

import triton
import triton.language as tl

from mev_kernels.event.reference import BASE
from mev_kernels.triton_base import dot, narrow, rotate, span

MAX_RUNS = tl.constexpr(1024)  # in one launch
BIAS_STEP = tl.constexpr(256)  # a run's biases are padded to a multiple of this, since masking them in a loop is slow
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_BASE = tl.constexpr(math.log2(BASE))
_SCAN = tl.constexpr(64)

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_kernel = triton.jit(
    do_not_specialize=[
        "heads", "slots", "frames", "events", "max_length", "tokens", "frame_size", "token_offset", "share", "tiles",
        "splits", "sample_runs", "first_run", "stop_run", "first_frame",
    ],
    do_not_specialize_on_alignment=["lengths_ptr", "offset_ptr", "bias_ptr", "lse_ptr"],
)  # fmt: skip


@_kernel
def pack_kernel(
    k_ptr: tl.tensor, v_ptr: tl.tensor, lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor,
    packed_ptr: tl.tensor, key_bias_ptr: tl.tensor, runs_ptr: tl.tensor,
    heads: tl.int32, frames: tl.int32, events: tl.int32, max_length: tl.int32, splits: tl.int32, sample_runs: tl.int32,
    first_run: tl.int32, tokens: tl.int32, frame_size: tl.int32, token_offset: tl.int32, share: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one caption, for one run."""
    program, slots = tl.program_id(0), events * max_length
    head, event, run = program % heads, program // heads % events, (program // heads // events).to(tl.int64)
    sample, place = (first_run + run) // sample_runs, (first_run + run) % sample_runs
    frame = token_offset // frame_size + place // splits
    cell = (sample * frames + frame) * events
    slot, length, bias = caption_slots(lengths_ptr + sample * events, bias_ptr + cell, event, max_length)
    if offset_ptr is not None:
        cos, sin = phase(-tl.load(offset_ptr + cell + event), HEAD_DIM)
    for key in span(0, length, BLOCK_N):
        row = ((sample * events + event) * max_length + key) * heads + head
        k = load_rows(k_ptr, row, heads, length - key, BLOCK_N, HEAD_DIM)
        v = load_rows(v_ptr, row, heads, length - key, BLOCK_N, HEAD_DIM)
        if offset_ptr is not None:
            k = rotate(k, cos, sin)
        target, index = (run * heads + head) * 2 * slots + slot + key, key + tl.arange(0, BLOCK_N)
        store_rows(packed_ptr, target, 1, length - key, k, HEAD_DIM)
        store_rows(packed_ptr, target + slots, 1, length - key, v, HEAD_DIM)
        tl.store(_biases(key_bias_ptr, run, slots) + slot + index, bias, mask=(index < length) & (head == 0))
    if (head == 0) & (event == events - 1):
        spare = slot + length + tl.arange(0, BIAS_STEP)  # a run with no keys attends to one of zeros
        spare_bias = tl.where(spare == 0, 0.0, -math.inf)
        tl.store(_biases(key_bias_ptr, run, slots) + spare, spare_bias, spare < tl.cdiv(slots, BIAS_STEP) * BIAS_STEP)
        start = tl.maximum(frame * frame_size - token_offset, 0) + place % splits * share
        queries = tl.minimum(tl.minimum((frame + 1) * frame_size - token_offset, tokens) - start, share)
        tl.store(runs_ptr + 4 * run, sample * tokens + start)
        tl.store(runs_ptr + 4 * run + 1, queries)
        tl.store(runs_ptr + 4 * run + 2, slot + length)
        tl.store(runs_ptr + 4 * run + 3, queries)


@_kernel
def resident_kernel(
    q_descriptor: tl.tensor, out_descriptor: tl.tensor, lse_ptr: tl.tensor,
    packed_ptr: tl.tensor, key_bias_ptr: tl.tensor, runs_ptr: tl.tensor,
    heads: tl.int32, slots: tl.int32, share: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """A run's keys stay in shared memory, as a block and a half, while its queries pass through [runs,share,H·d].

    The host cannot count the keys without waiting. So if any run has more, this leaves all runs to be streamed.
    """
    head, run, every_run = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.arange(0, MAX_RUNS)
    most = tl.max(tl.load(runs_ptr + 4 * every_run + 2, mask=every_run < tl.num_programs(0) // heads, other=0))
    if most > BLOCK_N + BLOCK_N // 2:
        return
    first, queries, keys, _ = load_run(runs_ptr, run)
    tl.store(runs_ptr + 4 * run + 3, 0)
    k, v, bias = load_keys(packed_ptr, key_bias_ptr, slots, run, heads, head, 0, keys, BLOCK_N, HEAD_DIM)
    k2, v2, bias2 = load_keys(packed_ptr, key_bias_ptr, slots, run, heads, head, BLOCK_N, keys, BLOCK_N // 2, HEAD_DIM)
    for start in span(0, share, BLOCK_M):  # `queries` is the same, but a loaded bound costs 40 registers
        origin = [first // share, start, head * HEAD_DIM]
        q = tl.reshape(q_descriptor.load(origin), [BLOCK_M, HEAD_DIM])
        scores = dot(q, tl.trans(k)) * (_LOG2_E * HEAD_DIM**-0.5) + bias[None, :]
        peak = tl.max(scores, 1)
        scores2 = dot(q, tl.trans(k2)) * (_LOG2_E * HEAD_DIM**-0.5) + bias2[None, :]
        peak = tl.maximum(peak, tl.max(scores2, 1))
        weights = tl.exp2(scores - peak[:, None])
        mass, out = tl.sum(weights, 1), dot(narrow(weights, v.dtype), v)
        weights2 = tl.exp2(scores2 - peak[:, None])
        mass, out = mass + tl.sum(weights2, 1), dot(narrow(weights2, v.dtype), v2, out)
        out_descriptor.store(origin, tl.reshape(narrow(out * (1 / mass)[:, None], q.dtype), [1, BLOCK_M, HEAD_DIM]))
        store_lse(lse_ptr, first, queries, heads, head, start, peak, mass)


@_kernel
def streaming_kernel(
    q_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    packed_ptr: tl.tensor, key_bias_ptr: tl.tensor, runs_ptr: tl.tensor,
    heads: tl.int32, slots: tl.int32, tiles: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a run's queries, with an online softmax over any number of keys."""
    program = tl.program_id(0)  # heads vary fastest, so that neighbours read adjacent memory
    head, start, run = program % heads, program // heads % tiles * BLOCK_M, program // heads // tiles
    first, _, keys, queries = load_run(runs_ptr, run)
    if start >= queries:
        return
    row = (first + start).to(tl.int64) * heads + head
    q = load_rows(q_ptr, row, heads, queries - start, BLOCK_M, HEAD_DIM)
    peak, mass = tl.full([BLOCK_M], -math.inf, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for key in span(0, tl.maximum(keys, 1), BLOCK_N):
        k, v, bias = load_keys(packed_ptr, key_bias_ptr, slots, run, heads, head, key, keys, BLOCK_N, HEAD_DIM)
        scores = dot(q, tl.trans(k)) * (_LOG2_E * HEAD_DIM**-0.5) + bias[None, :]
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
        out = dot(narrow(weights, v.dtype), v, out * decay[:, None])
    store_rows(out_ptr, row, heads, queries - start, out * (1 / mass)[:, None], HEAD_DIM)
    store_lse(lse_ptr, first, queries, heads, head, start, peak, mass)


@_kernel
def backward_kernel(
    q_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor, dq_ptr: tl.tensor,
    packed_ptr: tl.tensor, key_bias_ptr: tl.tensor, runs_ptr: tl.tensor, dkey_bias_ptr: tl.tensor,
    heads: tl.int32, slots: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """All the gradients of one head of one run. No other program writes them, so they are the same in every call."""
    head, run = tl.program_id(0) % heads, tl.program_id(0) // heads
    first, queries, keys, _ = load_run(runs_ptr, run)
    lse_ptr += first.to(tl.int64) * heads + head * queries
    # Two forms of one loop are compiled. With every key in one block, it reads neither `out` nor an earlier dq.
    for several in tl.static_range(2):
        for key in span(0, tl.where((keys > BLOCK_N) == several, tl.maximum(keys, 1), 0), BLOCK_N):
            k, v, bias = load_keys(packed_ptr, key_bias_ptr, slots, run, heads, head, key, keys, BLOCK_N, HEAD_DIM)
            dk, dv, dbias = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32), tl.zeros_like(bias)
            for start in span(0, queries, BLOCK_M, num_stages=2 if several else None, disable_licm=True):
                row, index = (first + start).to(tl.int64) * heads + head, start + tl.arange(0, BLOCK_M)
                q = load_rows(q_ptr, row, heads, queries - start, BLOCK_M, HEAD_DIM)
                grad = load_rows(grad_ptr, row, heads, queries - start, BLOCK_M, HEAD_DIM)
                lse = tl.load(lse_ptr + index, mask=index < queries, other=math.inf)
                if several:
                    out = load_rows(out_ptr, row, heads, queries - start, BLOCK_M, HEAD_DIM)
                    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
                weights = tl.exp2(dot(k, tl.trans(q)) * (_LOG2_E * HEAD_DIM**-0.5) + bias[:, None] - lse[None, :])
                dweights = dot(v, tl.trans(grad))
                if not several:
                    delta = tl.sum(weights * dweights, 0)
                dscores = weights * (dweights - delta[None, :])
                if dkey_bias_ptr is not None:
                    dbias += tl.sum(dscores, 1)
                dproducts = narrow(dscores * HEAD_DIM**-0.5, q.dtype)
                dv, dk = dot(narrow(weights, q.dtype), grad, dv), dot(dproducts, q, dk)
                dq = tl.trans(dot(tl.trans(k), dproducts))
                if several:
                    dq += load_rows(dq_ptr, row, heads, tl.where(key > 0, queries - start, 0), BLOCK_M, HEAD_DIM)
                store_rows(dq_ptr, row, heads, queries - start, dq, HEAD_DIM)
            tl.debug_barrier()  # other threads read this block's keys, and will read its dq
            origin, slot = tl.program_id(0).to(tl.int64) * slots, key + tl.arange(0, BLOCK_N)
            store_rows(packed_ptr, 2 * origin + key, 1, keys - key, dk, HEAD_DIM)
            store_rows(packed_ptr, 2 * origin + slots + key, 1, keys - key, dv, HEAD_DIM)
            if dkey_bias_ptr is not None:
                tl.store(dkey_bias_ptr + origin + slot, dbias, mask=slot < keys)


@_kernel
def unpack_kernel(
    k_ptr: tl.tensor, lengths_ptr: tl.tensor, offset_ptr: tl.tensor, bias_ptr: tl.tensor,
    packed_ptr: tl.tensor, dkey_bias_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor, dtiming_ptr: tl.tensor,
    heads: tl.int32, frames: tl.int32, events: tl.int32, max_length: tl.int32, splits: tl.int32, sample_runs: tl.int32,
    first_run: tl.int32, stop_run: tl.int32, first_frame: tl.int32,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """dk and dv of one head of a few tokens: their slots in each run, rotated back and summed.

    `dtiming` [B,F,splits,E,parts,2] gets this program's part of the gradients of offset and bias.
    """
    program, slots, parts = tl.program_id(0), events * max_length, heads * tl.cdiv(max_length, BLOCK_N)
    head, key, caption = program % heads, program % parts // heads * BLOCK_N, (program // parts).to(tl.int64)
    sample, event, row = caption // events, (caption % events).to(tl.int32), (caption * max_length + key) * heads + head
    summed = tl.where(first_run > 0, max_length - key, 0)  # by an earlier launch
    dk = load_rows(dk_ptr, row, heads, summed, BLOCK_N, HEAD_DIM).to(tl.float32)
    dv = load_rows(dv_ptr, row, heads, summed, BLOCK_N, HEAD_DIM).to(tl.float32)
    stop_run = tl.where(key < tl.load(lengths_ptr + caption), tl.minimum((sample + 1) * sample_runs, stop_run), 0)
    for run in span(tl.maximum(sample * sample_runs, first_run), stop_run):
        place = first_frame * splits + run - sample * sample_runs
        cell = (sample * frames + place // splits) * events
        if tl.load(bias_ptr + cell + event) != -math.inf:
            slot, length, _ = caption_slots(lengths_ptr + sample * events, bias_ptr + cell, event, max_length)
            origin = (tl.cast(run - first_run, tl.int64) * heads + head) * slots
            part = load_rows(packed_ptr, 2 * origin + slot + key, 1, length - key, BLOCK_N, HEAD_DIM).to(tl.float32)
            dv += load_rows(packed_ptr, 2 * origin + slots + slot + key, 1, length - key, BLOCK_N, HEAD_DIM)
            if offset_ptr is not None:
                cos, sin = phase(tl.load(offset_ptr + cell + event), HEAD_DIM)
                part = tl.where(length > 0, rotate(part, cos, sin), 0.0)
            dk += part
            if dtiming_ptr is not None:
                own = dtiming_ptr + 2 * (
                    ((sample * frames * splits + place) * events + event) * parts + program % parts
                )
                index = key + tl.arange(0, BLOCK_N)
                tl.store(
                    own + 1, tl.sum(tl.load(dkey_bias_ptr + origin + slot + index, mask=index < length, other=0.0))
                )
                if offset_ptr is not None:  # a rotation's derivative is a quarter turn, times the frequency
                    k = load_rows(k_ptr, row, heads, length - key, BLOCK_N, HEAD_DIM).to(tl.float32)
                    tl.store(own, tl.sum(part * rotate(k, 0.0, -frequencies(HEAD_DIM))))
    store_rows(dk_ptr, row, heads, max_length - key, dk, HEAD_DIM)
    store_rows(dv_ptr, row, heads, max_length - key, dv, HEAD_DIM)


@triton.jit
def caption_slots(
    lengths_ptr: tl.tensor, bias_ptr: tl.tensor, event: tl.tensor, max_length: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A caption's first slot among one frame's keys, its number of slots, and its bias in base 2."""
    slot = event * 0
    for start in span(0, event, _SCAN):
        earlier = start + tl.arange(0, _SCAN)
        slot += tl.sum(_in_reach(lengths_ptr + earlier, bias_ptr + earlier, earlier < event, max_length)[0])
    length, bias = _in_reach(lengths_ptr + event, bias_ptr + event, True, max_length)
    return slot, length, bias


@triton.jit
def _in_reach(
    length_ptr: tl.tensor, bias_ptr: tl.tensor, mask: tl.tensor, max_length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Lengths are clamped, since checking them on the host would wait for the device."""
    bias = tl.load(bias_ptr, mask=mask, other=-math.inf) * _LOG2_E
    length = tl.minimum(tl.maximum(tl.load(length_ptr, mask=mask, other=0), 0), max_length).to(tl.int32)
    return tl.where(bias == -math.inf, 0, length), bias


@triton.jit
def load_run(runs_ptr: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, ...]:
    entry = runs_ptr + 4 * run
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def load_keys(
    packed_ptr: tl.tensor, key_bias_ptr: tl.tensor, slots: tl.tensor, run: tl.tensor, heads: tl.tensor, head: tl.tensor,
    first: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A block of a run's keys, values and biases."""
    row, slot = (run * heads + head).to(tl.int64) * 2 * slots + first, first + tl.arange(0, ROWS)
    k = load_rows(packed_ptr, row, 1, keys - first, ROWS, HEAD_DIM)
    v = load_rows(packed_ptr, row + slots, 1, keys - first, ROWS, HEAD_DIM)
    return k, v, tl.load(_biases(key_bias_ptr, run, slots) + slot)


@triton.jit
def _biases(key_bias_ptr: tl.tensor, run: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return key_bias_ptr + run * tl.cdiv(slots, BIAS_STEP) * BIAS_STEP


@triton.jit
def store_lse(
    lse_ptr: tl.tensor, first: tl.tensor, queries: tl.tensor, heads: tl.tensor, head: tl.tensor, start: tl.tensor,
    peak: tl.tensor, mass: tl.tensor,
) -> None:  # fmt: skip
    """A tile's log-sum-exp, if a backward pass will follow. A run's lie together, as [H,queries]."""
    if lse_ptr is not None:
        index = start + tl.arange(0, peak.shape[0])
        tl.store(lse_ptr + first.to(tl.int64) * heads + head * queries + index, peak + tl.log2(mass), index < queries)


@triton.jit
def _tile(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Only the tile's origin is 64-bit. Strides count whole rows, so the compiler knows that each is aligned.
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, _padded(HEAD_DIM))[None, :]
    return ptr + row * HEAD_DIM + (rows * step * HEAD_DIM + columns), (rows < count) & (columns < HEAD_DIM)


@triton.jit
def load_rows(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Rows `row`, `row + step`, ... as a tile that is zero after the first `count`."""
    pointers, mask = _tile(ptr, row, step, count, ROWS, HEAD_DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor, row: tl.tensor, step: tl.tensor, count: tl.tensor, x: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    pointers, mask = _tile(ptr, row, step, count, x.shape[0], HEAD_DIM)
    tl.store(pointers, narrow(x, ptr.dtype.element_ty), mask=mask)


@triton.constexpr_function
def _padded(head_dim: int) -> int:
    return max(16, 1 << (int(head_dim) - 1).bit_length())


@triton.jit
def frequencies(HEAD_DIM: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.arange(0, _padded(HEAD_DIM) // 2) * (-2.0 * _LOG2_BASE / HEAD_DIM))[None, :]


@triton.jit
def phase(position: tl.tensor, HEAD_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cosine and sine of each pair's angle: one row serves a whole event, however many tokens it has."""
    turns = position * (0.5 / math.pi) * frequencies(HEAD_DIM)
    # Taylor series of the half angle, within ±π/2, reach float32's precision with no branch. tl.sin and tl.cos
    # bring a slow path for huge angles, and on NVIDIA a stack frame for it.
    half = (turns - tl.floor(turns + 0.5)) * math.pi
    square = half * half
    cos, sinc = 1.0, 1.0
    for n in tl.static_range(12, 0, -2):
        cos = 1 - square * cos * (1 / (n * (n - 1)))
        sinc = 1 - square * sinc * (1 / (n * (n + 1)))
    sin = half * sinc
    return cos * cos - sin * sin, 2 * sin * cos
