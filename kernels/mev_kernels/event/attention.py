"""The public function: it checks and casts its arguments, then calls the op."""

import torch
from torch import Tensor

from mev_kernels.backends import accumulation_dtype, autocast, check_backend, default_backend
from mev_kernels.event.op import BACKENDS, run_op
from mev_kernels.event.reference import Problem, reference_attention


def event_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    offset: Tensor | None,
    bias: Tensor,
    backend: str = "auto",
    *,
    tokens_per_frame: int | None = None,
    token_offset: int = 0,
) -> Tensor:
    """softmax(q·rotate(k, −offset[f,e])/√d + bias[f,e])·v, with one softmax over the tokens of all events.

    Args:
        q: [B,N,H,d], frame-major. Token n is in frame f = (token_offset + n) // tokens_per_frame.
        k, v: [B,E,S,H,d], the tokens of E captions.
        lengths: integer [B,E]. Tokens past a caption's length are ignored, whatever they hold.
        offset: [B,F,E], each frame's RoPE position relative to each event, or None for no rotation.
        bias: [B,F,E]. Where it is −∞ the event is skipped.
        backend: "auto", "triton", "sdpa", "xformers" or "reference". MEV_KERNELS_BACKEND replaces "auto".
        tokens_per_frame: N // F by default; needed when q is a slice of the sequence.
        token_offset: where that slice starts, which may be in mid-frame.

    Returns:
        [B,N,H,d], zero in frames that reach no key. Gradients go to q, k, v, offset and bias.
    """
    check_backend(backend, BACKENDS)
    if backend == "auto":
        check_backend(backend := default_backend(), BACKENDS, "MEV_KERNELS_BACKEND")
    q, k, v = autocast(q, k, v)
    _check_tensors(q, k, v, lengths, offset, bias)
    tokens_per_frame = _frame_size(q.shape[1], bias.shape[1], tokens_per_frame, token_offset)
    precise = accumulation_dtype(q.dtype)
    if offset is not None and offset.dtype != precise:
        offset = offset.to(precise)
    if bias.dtype != precise:
        bias = bias.to(precise)
    problem = Problem(q, k, v, lengths, offset, bias, tokens_per_frame, token_offset)
    if backend == "reference":
        return reference_attention(problem)
    return run_op(backend, problem)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, offset: Tensor | None, bias: Tensor) -> None:
    if q.ndim != 4 or k.ndim != 5 or v.shape != k.shape or k.shape[0] != q.shape[0] or k.shape[3:] != q.shape[2:]:
        raise ValueError(
            f"q must be [B,N,H,d] and k, v [B,E,S,H,d], not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if lengths.shape != k.shape[:2] or lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise ValueError(
            f"lengths must be integers [B,E] = {list(k.shape[:2])}, not {lengths.dtype} {list(lengths.shape)}."
        )
    if bias.ndim != 3 or (bias.shape[0], bias.shape[2]) != k.shape[:2] or not bias.is_floating_point():
        raise ValueError(
            f"bias must be floats [B,F,E] = [{k.shape[0]}, F, {k.shape[1]}], not {bias.dtype} {list(bias.shape)}."
        )
    if offset is not None and offset.shape != bias.shape:
        raise ValueError(f"offset must have the shape of bias, {list(bias.shape)}, not {list(offset.shape)}.")
    if offset is not None and q.shape[-1] % 2:
        raise ValueError(f"The rotation needs an even head size, not {q.shape[-1]}.")
    for name, x in (("k", k), ("v", v), ("lengths", lengths), ("offset", offset), ("bias", bias)):
        if x is not None and x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}.")


def _frame_size(tokens: int, frames: int, tokens_per_frame: int | None, token_offset: int) -> int:
    if tokens_per_frame is None:
        if frames == 0 or tokens % frames:
            raise ValueError(f"{tokens} tokens do not divide into {frames} frames: for a slice, pass tokens_per_frame.")
        tokens_per_frame = max(tokens // frames, 1)
    if tokens_per_frame < 1 or token_offset < 0 or token_offset + tokens > frames * tokens_per_frame:
        raise ValueError(
            f"Tokens {token_offset} to {token_offset + tokens} do not lie within {frames} frames "
            f"with tokens_per_frame={tokens_per_frame}."
        )
    return tokens_per_frame
