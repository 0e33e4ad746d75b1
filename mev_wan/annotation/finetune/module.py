"""The Lightning module: the language model learns the answers, under a frozen vision tower and projector."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from mev_wan.annotation.finetune.batches import Batch
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.errors import InputError
from mev_wan.training.schedule import ScheduledModule


class SegmenterTuning(ScheduledModule):
    recipe: SegmenterRecipe

    def __init__(self, network: Any, recipe: SegmenterRecipe, steps: int) -> None:
        super().__init__()
        self.network, self.recipe, self.steps = network, recipe, steps
        language_model = network.get_decoder()
        if language_model in (network, network.base_model):
            raise InputError(f"{recipe.model}: its language model cannot be told from its vision tower")
        network.requires_grad_(False).train()
        language_model.requires_grad_(True)
        network.get_output_embeddings().requires_grad_(True)
        if recipe.gradient_checkpointing:
            language_model.activation_checkpointing_enable()

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def configure_model(self) -> None:
        if self.recipe.fsdp:
            for module in (*self.network.get_decoder().layers, self.network):
                fully_shard(module, mesh=self.device_mesh, reshard_after_forward=True)

    def loss(self, batch: Batch) -> Tensor:
        """The mean over the answer's tokens. No other position's logits are computed."""
        logits = self.network(**batch.inputs, logits_to_keep=len(batch.answer), use_cache=False).logits
        return cross_entropy(logits[0].float(), batch.answer)

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> Optimizer:
        weights = self.trained().values()
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": self.recipe.optimizer.weight_decay},
            {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, fused=self.trainer.precision != "16-mixed")
