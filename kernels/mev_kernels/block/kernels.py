"""The Triton kernels. A token's row of WIDTH numbers stays in registers from its load to its store.

A pointer of None switches its part of a kernel off. An operand comes with the steps, in rows, from one sample and
one token to the next: 0 broadcasts it. Results and incoming gradients are contiguous. The backward kernels work
the row's statistics out again, which costs no traffic, and each of their programs sums the parameters' gradients
over its own run of tokens, so nothing is atomic.
"""

import triton
import triton.language as tl

from mev_kernels.triton_base import narrow, rotate, span

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_STEPS = [f"{name}_{axis}" for name in ("x", "update", "gate", "weight", "bias") for axis in "bn"]
_kernel = triton.jit(do_not_specialize=[*_STEPS, "tokens", "run"])


@_kernel
def residual_norm_kernel(
    x_ptr: tl.tensor, x_b: tl.int64, x_n: tl.int64,
    update_ptr: tl.tensor, update_b: tl.int64, update_n: tl.int64,
    gate_ptr: tl.tensor, gate_b: tl.int64, gate_n: tl.int64,
    weight_ptr: tl.tensor, weight_b: tl.int64, weight_n: tl.int64,
    bias_ptr: tl.tensor, bias_b: tl.int64, bias_n: tl.int64,
    y_ptr: tl.tensor, out_ptr: tl.tensor, tokens: tl.int32, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, b, n = _own_token(tokens)
    x = _load(x_ptr, b * x_b + n * x_n, WIDTH, BLOCK)
    if update_ptr is not None:
        update = _load(update_ptr, b * update_b + n * update_n, WIDTH, BLOCK)
        if gate_ptr is not None:
            update *= _load(gate_ptr, b * gate_b + n * gate_n, WIDTH, BLOCK)
        # The norm takes the sum as it is stored, which is also what the backward pass will read.
        x = _store(y_ptr, row, x + update, WIDTH).to(tl.float32)
    if out_ptr is not None:
        unit, _ = _normalised(_centred(x, WIDTH), eps, WIDTH)
        weight = _load(weight_ptr, b * weight_b + n * weight_n, WIDTH, BLOCK)
        _store(out_ptr, row, unit * weight + _load(bias_ptr, b * bias_b + n * bias_n, WIDTH, BLOCK), WIDTH)


@_kernel
def residual_norm_grad_kernel(
    x_ptr: tl.tensor, x_b: tl.int64, x_n: tl.int64,
    update_ptr: tl.tensor, update_b: tl.int64, update_n: tl.int64,
    gate_ptr: tl.tensor, gate_b: tl.int64, gate_n: tl.int64,
    weight_ptr: tl.tensor, weight_b: tl.int64, weight_n: tl.int64,
    dy_ptr: tl.tensor, dout_ptr: tl.tensor,
    dx_ptr: tl.tensor, dupdate_ptr: tl.tensor, dgate_ptr: tl.tensor, dweight_ptr: tl.tensor,
    tokens: tl.int32, run: tl.int32, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """x is what the norm took. The bias is left to the host, since a third running sum spills at width 5120."""
    part, b, start, stop = _own_run(tokens, run)
    dgate = tl.zeros([1, BLOCK], tl.float32)
    dweight = tl.zeros([1, BLOCK], tl.float32)
    for n in span(start, stop):
        row = b * tokens + n
        if dout_ptr is None:
            dx = _load(dy_ptr, row, WIDTH, BLOCK)
        else:
            unit, scale = _normalised(_centred(_load(x_ptr, b * x_b + n * x_n, WIDTH, BLOCK), WIDTH), eps, WIDTH)
            dout = _load(dout_ptr, row, WIDTH, BLOCK)
            dweight += dout * unit
            dunit = dout * _load(weight_ptr, b * weight_b + n * weight_n, WIDTH, BLOCK)
            dx = _normalised_grad(_centred(dunit, WIDTH), unit, scale, WIDTH)
            if dy_ptr is not None:
                dx += _load(dy_ptr, row, WIDTH, BLOCK)
        if dx_ptr is not None:
            _store(dx_ptr, row, dx, WIDTH)
        if dgate_ptr is not None:
            dgate += dx * _load(update_ptr, b * update_b + n * update_n, WIDTH, BLOCK)
        if dupdate_ptr is not None:
            if gate_ptr is not None:
                dx *= _load(gate_ptr, b * gate_b + n * gate_n, WIDTH, BLOCK)
            _store(dupdate_ptr, row, dx, WIDTH)
    if dgate_ptr is not None:
        _store(dgate_ptr, part, dgate, WIDTH)
    if dweight_ptr is not None:
        _store(dweight_ptr, part, dweight, WIDTH)


@_kernel
def rms_norm_rope_kernel(
    x_ptr: tl.tensor, x_b: tl.int64, x_n: tl.int64,
    weight_ptr: tl.tensor, weight_b: tl.int64, weight_n: tl.int64,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, out_ptr: tl.tensor, tokens: tl.int32, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    row, b, n = _own_token(tokens)
    unit, _ = _normalised(_load(x_ptr, b * x_b + n * x_n, WIDTH, BLOCK), eps, WIDTH)
    out = unit * _load(weight_ptr, b * weight_b + n * weight_n, WIDTH, BLOCK)
    if cos_ptr is not None:
        out = rotate(out, _per_pair(cos_ptr, n, HEAD_DIM, BLOCK), _per_pair(sin_ptr, n, HEAD_DIM, BLOCK))
    _store(out_ptr, row, out, WIDTH)


@_kernel
def rms_norm_rope_grad_kernel(
    x_ptr: tl.tensor, x_b: tl.int64, x_n: tl.int64,
    weight_ptr: tl.tensor, weight_b: tl.int64, weight_n: tl.int64,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, dout_ptr: tl.tensor, dx_ptr: tl.tensor, dweight_ptr: tl.tensor,
    tokens: tl.int32, run: tl.int32, eps: tl.float32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    part, b, start, stop = _own_run(tokens, run)
    dweight = tl.zeros([1, BLOCK], tl.float32)
    for n in span(start, stop):
        row = b * tokens + n
        dout = _load(dout_ptr, row, WIDTH, BLOCK)
        if cos_ptr is not None:
            dout = rotate(dout, _per_pair(cos_ptr, n, HEAD_DIM, BLOCK), -_per_pair(sin_ptr, n, HEAD_DIM, BLOCK))
        unit, scale = _normalised(_load(x_ptr, b * x_b + n * x_n, WIDTH, BLOCK), eps, WIDTH)
        dweight += dout * unit
        if dx_ptr is not None:
            dunit = dout * _load(weight_ptr, b * weight_b + n * weight_n, WIDTH, BLOCK)
            _store(dx_ptr, row, _normalised_grad(dunit, unit, scale, WIDTH), WIDTH)
    if dweight_ptr is not None:
        _store(dweight_ptr, part, dweight, WIDTH)


@triton.jit
def _own_token(tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row, sample and token."""
    row = tl.program_id(0)
    return row.to(tl.int64), (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)


@triton.jit
def _own_run(tokens: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row of partial sums, its sample and its range of tokens."""
    part, sample, index = _own_token(tl.cdiv(tokens, run))
    return part, sample, index * run, tl.minimum((index + 1) * run, tokens)


@triton.jit
def _load(ptr: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A row as float32 [1,BLOCK], zero past WIDTH."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(ptr + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store(ptr: tl.tensor, row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the row as rounded."""
    columns = tl.arange(0, x.shape[1])[None, :]
    rounded = narrow(x, ptr.dtype.element_ty)
    tl.store(ptr + row * WIDTH + columns, rounded, mask=columns < WIDTH)
    return rounded


@triton.jit
def _per_pair(table_ptr: tl.tensor, token: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A token's cosines or sines for every head, [1,BLOCK/2]. The table's duplicates keep the loads wide."""
    doubled = tl.load(table_ptr + token * HEAD_DIM + tl.arange(0, BLOCK)[None, :] % HEAD_DIM)
    values, _ = tl.split(tl.reshape(doubled.to(tl.float32), (1, BLOCK // 2, 2)))
    return values


@triton.jit
def _centred(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x - _mean(x, WIDTH), 0.0)


@triton.jit
def _normalised(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x at a root mean square of 1, and the factor that took it there."""
    scale = tl.rsqrt(_mean(x * x, WIDTH) + eps)
    return x * scale, scale


@triton.jit
def _normalised_grad(dunit: tl.tensor, unit: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (dunit - unit * _mean(dunit * unit, WIDTH)) * scale


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1 / WIDTH)
