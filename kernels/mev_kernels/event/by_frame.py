"""The portable path for large frames on a CPU, which takes them one at a time, in float32 or float64.

A frame then pays for its own keys only, its scores stay in the processor's cache, and the last product writes straight
into the result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mev_kernels.event.portable import rotate_
from mev_kernels.event.reference import Gradients, Problem, angles, offset_grad

_LARGE_FRAME = 2**16  # numbers in a frame's queries: with fewer, the loop costs more than it saves
_QUERIES_AT_ONCE = 512  # bounds the scores that are held
_SLOT_STEP = 8  # products are faster when the number of keys is a multiple of this, even with the padding


def suits(problem: Problem) -> bool:
    q, size = problem.q, problem.tokens_per_frame
    large = q.shape[1] > size and size * q.shape[2] * q.shape[3] >= _LARGE_FRAME
    return q.is_cpu and large and q.dtype == problem.bias.dtype


class _Caption(NamedTuple):
    tokens: tuple[int, int, slice]  # its place in k and v
    slots: slice  # its place among the frame's keys
    phase: Tensor | None  # complex [d/2]


class _Frame(NamedTuple):
    sample: int
    number: int
    runs: list[slice]  # of its queries
    captions: list[_Caption]  # those in reach
    keys: Tensor  # [H,K,d], rotated
    values: Tensor  # [H,K,d]
    bias: Tensor  # [K]

    def rows(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """For each run of queries, its part of each tensor [B,N,H,d], as a view [H,P,d]."""
        return ([x[self.sample, run].transpose(0, 1) for x in tensors] for run in self.runs)

    def weights(self, q: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, q, self.keys.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)


def _frames(problem: Problem) -> Iterator[_Frame]:
    """Each frame of each sample. A frame's keys are overwritten by the next one's."""
    q, k, v, lengths, offset, bias, size, skipped = problem
    lengths, tokens = lengths.clamp(0, k.shape[2]), q.shape[1]
    most = int(((bias != -torch.inf) * lengths[:, None]).sum(-1).max())
    keys, values = (q.new_empty(most + _SLOT_STEP, *k.shape[3:]) for _ in range(2))
    if offset is not None:
        angle = angles(-offset, q.shape[-1])
        phases = torch.complex(angle.cos(), angle.sin())

    for sample, (counts, biases) in enumerate(zip(lengths.tolist(), bias.tolist(), strict=True)):
        held = None
        for frame in range(skipped // size, (skipped + tokens - 1) // size + 1):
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
            used = len(key_biases)
            key_biases += [-torch.inf] * (-used % _SLOT_STEP)
            if reach != held:
                keys[used : len(key_biases)] = values[used : len(key_biases)] = 0
            held, start, stop = reach, max(frame * size - skipped, 0), min((frame + 1) * size - skipped, tokens)
            runs = [slice(first, min(first + _QUERIES_AT_ONCE, stop)) for first in range(start, stop, _QUERIES_AT_ONCE)]
            frame_keys, frame_values = (x[: len(key_biases)].transpose(0, 1) for x in (keys, values))
            yield _Frame(sample, frame, runs, captions, frame_keys, frame_values, bias.new_tensor(key_biases))


def forward(problem: Problem, for_backward: bool) -> tuple[Tensor, Tensor]:
    out = problem.q.new_empty(problem.q.shape)
    for frame in _frames(problem):
        for q, result in frame.rows(problem.q, out):
            torch.bmm(frame.weights(q), frame.values, out=result)  # zeros, where a frame has no keys
    return out, problem.empty_lse().zero_()  # the backward pass takes the softmax again


@torch.autocast("cpu", enabled=False)  # it may run inside a region that the forward pass did not
def backward(problem: Problem, grad: Tensor, out: Tensor, lse: Tensor, timing: bool) -> Gradients:
    scale = problem.q.shape[-1] ** -0.5
    dq, dk, dv = out.new_empty(out.shape), out.new_zeros(problem.k.shape), out.new_zeros(problem.k.shape)
    dtiming = out.new_zeros(*problem.bias.shape, 2) if timing else None
    for frame in _frames(problem):
        (dkeys, dvalues), dbias = out.new_zeros(2, *frame.keys.shape), torch.zeros_like(frame.bias)
        for q, dout, result in frame.rows(problem.q, grad, dq):
            weights = frame.weights(q)
            dscores = torch.bmm(dout, frame.values.mT).mul_(weights)
            dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1).mul_(scale)
            torch.bmm(dscores, frame.keys, out=result)
            dkeys.baddbmm_(dscores.mT, q)
            dvalues.baddbmm_(weights.mT, dout)
            if timing:
                dbias += dscores.sum((0, 1)) / scale
        for tokens, slots, phase in frame.captions:
            if dtiming is not None:
                cell = dtiming[frame.sample, frame.number, tokens[1]]
                cell[0] = 0 if phase is None else offset_grad(frame.keys[:, slots], dkeys[:, slots]).sum()
                cell[1] = dbias[slots].sum()
            rotated = dkeys[:, slots] if phase is None else rotate_(dkeys[:, slots], phase.conj_physical())
            dk[tokens].add_(rotated.transpose(0, 1))
            dv[tokens].add_(dvalues[:, slots].transpose(0, 1))
    return [dq, dk, dv] if dtiming is None else [dq, dk, dv, dtiming]
