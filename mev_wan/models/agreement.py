"""Whether two results differ by more than rounding, which grows with a model's depth and so has to be measured."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NOISE_FACTOR = 3
FLOOR = 1e-4
CEILING = 0.2  # to allow more would be to check nothing


class Agreement(NamedTuple):
    """Each figure is ‖result − expected‖ / ‖expected‖."""

    name: str
    difference: float
    noise: float | None  # None where the two should be equal
    allowed: float

    @property
    def ok(self) -> bool:
        return self.difference <= self.allowed


def judge(name: str, result: Tensor, expected: Tensor, again: Tensor | None = None, floor: float = FLOOR) -> Agreement:
    """`again` is `expected`, computed once more from `nudged` inputs: how far it moves is the noise."""
    noise = None if again is None else _distance(again, expected)
    allowed = 0.0 if noise is None else min(CEILING, max(floor, NOISE_FACTOR * noise))
    return Agreement(name, _distance(result, expected), noise, allowed)


def nudged(x: Tensor) -> Tensor:
    """x as if it had been rounded another way. All later rounding then falls differently too."""
    jitter = torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return (x.cpu().double() * (1 + jitter * torch.finfo(x.dtype).eps / 4)).to(x)


def _distance(result: Tensor, expected: Tensor) -> float:
    """Infinite for another shape, for NaN, and where all that is expected is zero."""
    if result.shape != expected.shape:
        return math.inf
    result, expected = result.cpu().double(), expected.cpu().double()
    return float(((result - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf))
