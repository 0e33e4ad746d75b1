"""The learning rate's schedule and the clipping that every recipe shares."""

import math
from typing import Any

from lightning import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer


class ScheduledModule(LightningModule):
    recipe: Any
    steps: int

    def learning_rate(self, step: int) -> float:
        """A linear warm-up under a cosine decay. It follows from the step alone, so there is no state to restore."""
        settings = self.recipe.optimizer
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        decay = settings.final_rate_factor + (1 - settings.final_rate_factor) * cosine
        return settings.learning_rate * min(1.0, (step + 1) / (settings.warmup_steps + 1)) * decay

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.learning_rate(self.global_step) * group.get("rate_factor", 1)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's mixed precision refuses to clip for a fused optimizer, even in bfloat16, which has no scaler."""
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)
