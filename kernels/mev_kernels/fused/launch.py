"""The host's side of the kernels: layouts, grids and buffers. Nothing here waits for the device."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_kernels.fused.blocks import INTERPRETED, probe_kernel
from mev_kernels.fused.kernels import forward_kernel, key_grad_kernel, query_grad_kernel
from mev_kernels.fused.tiles import Tile, tiles_for
from mev_kernels.problem import Gradients, Problem

_MAX_PROGRAMS = 2**23  # HIP counts a grid's threads in 32 bits, and a program has up to 512
_MAX_TOKEN_STRIDE = 2**23  # offsets within a tile are 32-bit
_KEY_GRAD_PROGRAMS = 512  # a few for each of a large GPU's processors
_MIN_SHARE = 256  # fewer queries would not pay for writing their part of dk and dv

logger = logging.getLogger(__name__)


class Launch(NamedTuple):
    """One kernel call as data, so that it can also be compiled for a GPU that is not here."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, int]

    def run(self) -> None:
        if self.programs >= _MAX_PROGRAMS:
            raise ValueError(f"{self.programs} tiles are too many for one Triton launch: split the batch.")
        with torch.cuda.device_of(next(x for x in self.arguments if isinstance(x, Tensor))):
            self.kernel[(self.programs,)](*self.arguments, **self.options)


def device_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, if they cannot."""
    if device.type == "cpu":
        return None if INTERPRETED else "on the CPU it needs TRITON_INTERPRET=1, set before triton is imported"
    if device.type != "cuda":
        return f"it needs a CUDA or ROCm device, not {device.type}"
    name = architecture_of(device)
    if name.startswith("sm_") and int(name[3:]) < 80:
        return f"it needs an NVIDIA GPU of sm_80 or later, not {name}"
    return _launch_obstacle(device)


@functools.cache
def _launch_obstacle(device: torch.device) -> str | None:
    """Triton builds its launcher at the first launch, which takes a C compiler and Python's headers."""
    try:
        Launch(probe_kernel, 1, (torch.empty(1, device=device),), {}).run()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, its exit status and a missing driver library share no base class
        cause = f"it cannot launch a kernel ({str(error).strip().partition(chr(10))[0][:200]})"
        logger.warning("Using the portable path in place of Triton: %s. It needs a C compiler and Python.h.", cause)
        return cause
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    launch, out, lse = plan_forward(problem, architecture_of(problem.q.device))
    launch.run()
    return out, lse


def backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    launches, (dq, dk_parts, dv_parts) = plan_backward(problem, grad, out, lse, architecture_of(problem.q.device))
    for launch in launches:
        launch.run()
    return dq, dk_parts.sum(2).to(dq.dtype), dv_parts.sum(2).to(dq.dtype)


def plan_forward(problem: Problem, architecture: str) -> tuple[Launch, Tensor, Tensor]:
    """The launch, and the output and log-sum-exp that it will fill."""
    q, tile = problem.q, tiles_for(architecture, problem.q.dtype).forward
    out, lse = q.new_empty(q.shape), problem.empty_lse()
    arguments = (*_shared_arguments(problem), out, lse)
    return Launch(forward_kernel, _query_tiles(problem, tile), arguments, _options(q, tile, architecture)), out, lse


def plan_backward(
    problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, architecture: str
) -> tuple[list[Launch], Gradients]:
    """The launches in order, and the dq and the parts of dk and dv that they will fill."""
    q, (batch, events, max_length, heads, head_dim) = problem.q, problem.k.shape
    _, query_tile, key_tile = tiles_for(architecture, q.dtype)
    shared, grad, out, lse = _shared_arguments(problem), packed(grad), packed(out), lse.contiguous()
    # Only a caption's first block of keys counts towards filling the GPU, as the rest may be padding.
    splits = min(_cdiv(_KEY_GRAD_PROGRAMS, batch * events * heads), _cdiv(q.shape[1], _MIN_SHARE))
    dq, delta = q.new_empty(q.shape), problem.empty_lse()
    dk, dv = (lse.new_empty(batch, events, splits, max_length, heads, head_dim) for _ in range(2))
    query_grad = Launch(
        query_grad_kernel,
        _query_tiles(problem, query_tile),
        (*shared, grad, out, lse, delta, dq),
        _options(q, query_tile, architecture),
    )
    key_grad = Launch(
        key_grad_kernel,
        batch * events * splits * heads * _cdiv(max_length, key_tile.keys),
        (*shared, grad, lse, delta, dk, dv, splits),
        _options(q, key_tile, architecture),
    )
    return [query_grad, key_grad], (dq, dk, dv)


@functools.cache
def architecture_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "interpreter"
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def _shared_arguments(problem: Problem) -> tuple[Any, ...]:
    q, k, v, lengths, offset, bias, tokens_per_frame, token_offset = problem
    _, tokens, heads, head_dim = q.shape
    q = q if _readable_in_place(q) else packed(q)
    tables = lengths.long().contiguous(), None if offset is None else offset.contiguous(), bias.contiguous()
    strides = q.stride(0) // head_dim, q.stride(1) // head_dim
    sizes = tokens, heads, *bias.shape[1:], k.shape[2], tokens_per_frame, token_offset
    return q, packed(k), packed(v), *tables, *strides, *sizes


def _readable_in_place(q: Tensor) -> bool:
    """True of a slice of the sequence, and of one part of a fused projection."""
    (batch_stride, token_stride, *inner), head_dim = q.stride(), q.shape[-1]
    in_rows = inner == [head_dim, 1] and batch_stride % head_dim == token_stride % head_dim == 0
    return in_rows and token_stride < _MAX_TOKEN_STRIDE and aligned(q)


def packed(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and aligned(x) else x.clone(memory_format=torch.contiguous_format)


def aligned(x: Tensor) -> bool:
    """Triton would compile a second, slower kernel for a tensor that is not."""
    return x.data_ptr() % 16 == 0


def _query_tiles(problem: Problem, tile: Tile) -> int:
    (batch, tokens, heads, _), size = problem.q.shape, problem.tokens_per_frame
    frames = _cdiv(problem.token_offset % size + tokens, size)
    return batch * frames * _cdiv(min(size, tokens), tile.queries) * heads


def _options(q: Tensor, tile: Tile, architecture: str) -> dict[str, int]:
    head_dim = q.shape[-1]
    options = {
        "HEAD_DIM": head_dim,
        "BLOCK_D": max(16, 1 << (head_dim - 1).bit_length()),
        "BLOCK_M": tile.queries,
        "BLOCK_N": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages if head_dim > 32 else 1,  # Triton 3.6 spills when it pipelines narrow heads
    }
    if architecture.startswith("sm_"):
        options["maxnreg"] = tile.registers
    elif architecture.startswith("gfx9"):
        options["matrix_instr_nonkdim"] = 16  # 32×32 instructions would leave waves idle on tiles this small
    return options


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
