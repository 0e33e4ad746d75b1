"""Where sampling departs from the exact computation: a window on self-attention, and steps that are reused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from diffusers import FasterCacheConfig, MagCacheConfig, TextKVCacheConfig

from mev_kernels.window import MIN_WINDOW
from mev_wan.errors import InputError
from mev_wan.models.sampling import MAX_WINDOW

SELF_ATTENTIONS = ("auto", "dense", "windowed")
PRESETS = ("exact", "fast")
EXACT_SHARE = 0.2  # of the steps: the first ones settle the layout, so `fast` computes them all
FEW_STEPS = 8  # with no more than these, every step differs too much from the last to be reused
REUSED_STEPS = 2  # after each computed one


class Shortcuts(NamedTuple):
    window: int | None  # latent frames for each query, or None for dense attention
    preset: str

    @classmethod
    def choose(cls, self_attention: str, preset: str, frames: int, trained_frames: int) -> "Shortcuts":
        """For a video of `frames` latent frames. A window that would hold them all is no window."""
        for name, value, known in (("self_attention", self_attention, SELF_ATTENTIONS), ("preset", preset, PRESETS)):
            if value not in known:
                raise InputError(f"{name} must be one of {', '.join(known)}, not {value!r}")
        window = min(trained_frames, MAX_WINDOW)
        window = max(MIN_WINDOW, (window + 1) // 2 if preset == "fast" else window)
        exact = self_attention == "auto" and preset == "exact" and frames <= trained_frames
        return cls(None if exact or self_attention == "dense" or frames <= window else window, preset)

    def describe(self) -> dict[str, Any]:
        attention = "dense" if self.window is None else "windowed"
        return {"self_attention": attention, "window": self.window, "preset": self.preset}

    @contextmanager
    def reusing_steps(self, transformer: Any, own: range, steps: int) -> Iterator[None]:
        """`fast` is diffusers' MagCache on a fixed schedule, which needs no calibration. A user's own cache stays.

        `own` are the steps that this transformer takes.
        """
        if self.preset != "fast" or steps <= FEW_STEPS or transformer.is_cache_enabled:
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


def check_step_cache(config: Any) -> None:
    """Refuse those of diffusers' caches that assume what is not so here."""
    if isinstance(config, TextKVCacheConfig):
        raise InputError("TextKVCache is not for Wan, and the pipeline already projects the text's keys only once")
    if isinstance(config, FasterCacheConfig) and not config.is_guidance_distilled:
        raise InputError("Wan runs guidance's halves apart, so FasterCache needs is_guidance_distilled=True")
