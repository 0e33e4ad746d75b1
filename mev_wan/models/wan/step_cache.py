"""Reusing one step's result in the next ones, as the `fast` preset does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import MagCacheConfig

EXACT_SHARE = 0.2  # of the steps: the first ones settle the layout, so `fast` computes them all
FEW_STEPS = 8  # with no more than these, every step differs too much from the last to be reused
REUSED_STEPS = 2  # after each computed one


@contextmanager
def reusing_steps(transformer: Any, own: range, steps: int) -> Iterator[None]:
    """diffusers' MagCache on a fixed schedule, which needs no calibration. A cache that the user has enabled stays.

    `own` are the steps that this transformer takes. The cache hooks it, so hold its lock.
    """
    if steps <= FEW_STEPS or transformer.is_cache_enabled:
        yield
        return
    ratios = torch.ones(steps)
    ratios[-1] = 0  # far from 1, so the last step, which gives the fine detail, is computed
    transformer.enable_cache(
        MagCacheConfig(
            mag_ratios=ratios[own.start : own.stop],
            num_inference_steps=len(own),
            retention_ratio=max(0, EXACT_SHARE * steps - own.start) / len(own),
            max_skip_steps=REUSED_STEPS,
        )
    )
    try:
        yield
    finally:
        transformer.disable_cache()
