"""The Lightning module: flow matching on a Wan transformer whose adapter alone is trainable."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from mev_wan.models.adapters.weights import adapter_parameters
from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
from mev_wan.models.window import TimeWindow
from mev_wan.training.data import Batch
from mev_wan.training.flow import sample_flow
from mev_wan.training.parallel import parallelise
from mev_wan.training.recipe import Recipe
from mev_wan.training.schedule import ScheduledModule


class EventFlowMatching(ScheduledModule):
    recipe: Recipe

    def __init__(self, transformer: MEVWanTransformer3DModel, recipe: Recipe, shift: float, steps: int) -> None:
        super().__init__()
        self.transformer, self.recipe, self.shift, self.steps = transformer, recipe, shift, steps

    def configure_model(self) -> None:
        parallelise(self.transformer, self.recipe.parallel, self.device_mesh)

    def loss(self, batch: Batch, drop_conditions: float) -> Tensor:
        size, device = len(batch.latents), batch.latents.device
        generator = torch.Generator(device).manual_seed(batch.seed)
        flow = sample_flow(batch.latents, self.shift, generator)
        # A dropped sample is exactly guidance's unconditional pass: the empty prompt, and no events.
        kept = torch.rand(size, generator=generator, device=device, dtype=torch.float32) >= drop_conditions
        text = torch.where(kept[:, None, None], batch.text, batch.empty_text)
        dtype = self.transformer.patch_embedding.weight.dtype
        frames = self.recipe.adapter.window
        # A dropped sample keeps its anchors, as both of guidance's passes do.
        window = None if frames is None else TimeWindow.anchored(frames, self.events_of(batch), batch.frame_times)
        prediction = self.transformer(
            flow.noisy.to(dtype),
            flow.timestep,
            text.to(dtype),
            events=self.events_of(batch, kept),
            frame_times=batch.frame_times,
            attention_kwargs={"window": window},
        ).sample
        return mse_loss(prediction.float(), flow.velocity)

    def events_of(self, batch: Batch, kept: Tensor | None = None) -> Any:
        if self.recipe.adapter.event_preset == "flat":
            return None
        return batch.events if kept is None else batch.events.keep(kept)

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch, self.recipe.flow.drop_conditions)

    def configure_optimizers(self) -> Optimizer:
        settings, parameters = self.recipe.optimizer, adapter_parameters(self.transformer)
        gates = [weight for name, weight in parameters.items() if name.endswith(".gate")]
        others = [weight for name, weight in parameters.items() if not name.endswith(".gate")]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in others if w.ndim > 1], "rate_factor": 1, "weight_decay": settings.weight_decay},
            {"params": [w for w in others if w.ndim == 1], "rate_factor": 1},
            {"params": gates, "rate_factor": settings.gate_rate_factor},
        ]
        fused = self.trainer.precision != "16-mixed"  # there, gradients must be unscaled before they are clipped
        return torch.optim.AdamW([group for group in groups if group["params"]], weight_decay=0.0, fused=fused)
