"""The portable path for large frames on a CPU, which takes them one at a time.

A frame then pays for its own keys only, and they stay in the processor's cache from their rotation to their use.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mev_kernels.event.portable import CpuAttention, rotate_, whole_slots
from mev_kernels.event.reference import Gradients, Problem, angles

_LARGE_FRAME = 2**16  # numbers in a frame's queries: with fewer, the loop costs more than it saves


def suits(problem: Problem) -> bool:
    _, tokens, heads, head_dim = problem.q.shape
    size = problem.tokens_per_frame
    return problem.q.is_cpu and tokens > size and size * heads * head_dim >= _LARGE_FRAME


class _Caption(NamedTuple):
    tokens: tuple[int, int, slice]  # its place in k and v
    slots: slice  # its place among the frame's keys
    phase: Tensor | None  # complex [d/2]


class _Frame(NamedTuple):
    queries: tuple[slice, slice]  # its place in q, as a batch of one
    captions: list[_Caption]  # those in reach
    keys: tuple[Tensor, Tensor, Tensor]  # rotated keys and values [1,K,H,d], and biases [1,1,K]


def _frames(problem: Problem) -> Iterator[_Frame]:
    """Each frame of each sample. A frame's keys are overwritten by the next one's."""
    q, k, v, lengths, offset, bias, size, skipped = problem
    lengths = lengths.clamp(0, k.shape[2])
    most = whole_slots(int(((bias != -torch.inf) * lengths[:, None]).sum(-1).max()))
    keys, values = bias.new_empty(most, *k.shape[3:]), v.new_empty(most, *k.shape[3:])
    if offset is not None:
        angle = angles(-offset, q.shape[-1])
        phases = torch.complex(angle.cos(), angle.sin())

    for sample, (counts, biases) in enumerate(zip(lengths.tolist(), bias.tolist(), strict=True)):
        held = None
        for frame in range(skipped // size, (skipped + q.shape[1] - 1) // size + 1):
            reach = [event for event, count in enumerate(counts) if count and biases[frame][event] != -torch.inf]
            captions: list[_Caption] = []
            key_biases: list[float] = []
            for event in reach:
                slots = slice(len(key_biases), len(key_biases) + counts[event])
                phase = None if offset is None else phases[sample, frame, event]
                captions.append(caption := _Caption((sample, event, slice(counts[event])), slots, phase))
                key_biases += [biases[frame][event]] * counts[event]
                if reach != held:  # neighbouring frames mostly see the same captions
                    values[slots] = v[caption.tokens]
                if reach != held or phase is not None:
                    keys[slots] = k[caption.tokens]
                if phase is not None:
                    rotate_(keys[slots], phase)
            used, stop = len(key_biases), whole_slots(len(key_biases))
            if reach != held:
                keys[used:stop] = values[used:stop] = 0
            key_biases += [-torch.inf if used else 0] * (stop - used)  # a frame with no key attends to the zeros
            held, start = reach, frame * size - skipped
            folded = keys[None, :stop].to(v.dtype), values[None, :stop], bias.new_tensor([[key_biases]])
            yield _Frame((slice(sample, sample + 1), slice(max(start, 0), start + size)), captions, folded)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = problem.q.new_empty(problem.q.shape), problem.empty_lse()
    for queries, _, keys in _frames(problem):
        out[queries], lse[queries] = CpuAttention().forward(problem.q[queries], *keys)
    return out, lse


def backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    q = problem.q
    dq, dk, dv = q.new_empty(q.shape), lse.new_zeros(problem.k.shape), lse.new_zeros(problem.k.shape)
    for queries, captions, keys in _frames(problem):
        dq[queries], (dkeys,), (dvalues,) = CpuAttention().backward(
            grad[queries], q[queries], *keys, out[queries], lse[queries]
        )
        for tokens, slots, phase in captions:
            dk[tokens].add_(dkeys[slots] if phase is None else rotate_(dkeys[slots], phase.conj_physical()))
            dv[tokens].add_(dvalues[slots])
    return dq, dk.to(q.dtype), dv.to(q.dtype)
