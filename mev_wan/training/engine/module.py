"""What the adapter's and the segmenter's Lightning modules share: the logged loss, the optimizer and its schedule."""

import math
from inspect import signature
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from mev_wan.errors import InputError
from mev_wan.training.engine.recipes import OptimizerSettings


class PartlyFrozenModule(LightningModule):
    """Trains some of a model's weights. Its checkpoints hold only those."""

    def __init__(self, optimizer: OptimizerSettings | None) -> None:
        super().__init__()
        self.optimizer_settings, self.strict_loading = optimizer, False
        self._losses: dict[int, list[Tensor]] = {}  # of the step under way

    def loss(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def trained(self) -> dict[str, nn.Parameter]:
        """The weights that train, by their names in files."""
        raise NotImplementedError

    def rate_factors(self) -> dict[Tensor, float]:
        """For weights that do not train at the usual learning rate, their multiple of it."""
        return {}

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Logs the mean over all the batches of a step, where Lightning alone would log the last."""
        loss, step = self.loss(batch), self.global_step
        self._losses = {step: [*self._losses.get(step, []), loss.detach()]}
        self.log("loss", torch.stack(self._losses[step]).mean(), prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> Any:
        """The settings' optimizer, with a linear warm-up under a cosine decay."""
        steps = self.trainer.max_steps if self.trainer.max_steps > 0 else self.trainer.estimated_stepping_batches
        steps = steps if steps > 0 else math.inf  # Lightning gives −1 for a stream of unknown length: no decay then
        settings = self.optimizer_settings or OptimizerSettings(warmup_steps=int(min(100, steps / 10)))

        def schedule(step: int) -> float:
            cosine = (1 + math.cos(math.pi * step / steps)) / 2
            decay = settings.final_rate_factor + (1 - settings.final_rate_factor) * cosine
            return min(1.0, (step + 1) / (settings.warmup_steps + 1)) * decay

        special = self.rate_factors()
        factors: dict[Tensor, float] = {weight: special.get(weight, 1) for weight in self.trained().values()}
        # In float16, gradients must be unscaled before they are clipped, and a fused optimizer does that too late.
        optimizer = make_optimizer(settings, factors, fused=self.trainer.precision != "16-mixed")
        every_step = {"scheduler": LambdaLR(optimizer, schedule), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": every_step}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's mixed precision refuses to clip for a fused optimizer, even in bfloat16, which has no scaler."""
        if self.trainer.precision != "bf16-mixed":
            return super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def state_keys(self) -> dict[str, str]:
        """For each trained weight's name in files, its key in this module's state dict."""
        keys = {weight: key for key, weight in self.named_parameters()}
        return {name: keys[weight] for name, weight in self.trained().items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {key: checkpoint["state_dict"][key] for key in self.state_keys().values()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if strange := checkpoint["state_dict"].keys() ^ set(self.state_keys().values()):
            raise InputError(f"this checkpoint is of another design: only it or the module trains {min(strange)}")


def make_optimizer(settings: OptimizerSettings, factors: dict[Tensor, float], fused: bool = False) -> Optimizer:
    """`factors` holds each weight's multiple of the learning rate. Only matrices decay."""
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for weight, factor in factors.items():
        groups.setdefault((factor, weight.ndim <= 1), []).append(weight)
    name, rate = settings.name or "AdamW", settings.learning_rate
    try:
        kind: Any = resolve_name(name if "." in name else f"torch.optim.{name}")
        if Optimizer not in getattr(kind, "__mro__", ()):
            raise TypeError("it is not a torch optimizer")
        decays = "weight_decay" in signature(kind).parameters
        options = ({"fused": fused} if kind is AdamW else {}) | (settings.options or {})
        if ours := options.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"set optimizer.learning_rate and optimizer.weight_decay, and not the option {min(ours)}")
        arranged = [
            {"params": group, "lr": rate * factor}
            | ({"weight_decay": 0.0 if is_vector else settings.weight_decay} if decays else {})
            for (factor, is_vector), group in sorted(groups.items())
        ]
        return kind(arranged, **{"lr": rate} | options)
    except (ImportError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"optimizer {name}: {error}") from None
