"""All the tensors that a run changes: the adapter's weights, their moving average, and Adam's moments."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mev_wan.models.adapters.weights import adapter_parameters
from mev_wan.training.parallel import laid_out_like, whole

MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainingState:
    def __init__(self, model: nn.Module, optimizer: Optimizer, ema_decay: float | None) -> None:
        self.weights, self.optimizer, self.decay = adapter_parameters(model), optimizer, ema_decay
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()} if ema_decay else {}

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        if self.decay:
            decay = min(self.decay, step / (step + 9))  # a short memory at first, or the start would linger
            torch._foreach_lerp_(list(self.average.values()), list(self.weights.values()), 1 - decay)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the model holds the weights that its adapter would be saved with."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def adapter(self) -> dict[str, Tensor]:
        return {name: whole(weight).cpu() for name, weight in (self.average or self.weights).items()}

    def rest(self) -> dict[str, Tensor]:
        """What resuming needs besides the adapter."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            # Adam has no state until its first update, and float16's loss scaler may skip the first steps.
            state = self.optimizer.state.get(weight) or fresh_state(weight)
            tensors |= {f"{key}/{name}": state[key] for key in (*MOMENTS, "step")}
            if self.average:
                tensors[f"weight/{name}"] = weight
        return {name: whole(tensor).cpu() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, adapter: dict[str, Tensor], rest: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(laid_out_like(weight, rest.get(f"weight/{name}", adapter[name])))
            if self.average:
                self.average[name] = laid_out_like(weight, adapter[name])
            state = {key: laid_out_like(weight, rest[f"{key}/{name}"]) for key in MOMENTS}
            count_device = weight.device if self.optimizer.defaults["fused"] else "cpu"
            self.optimizer.state[weight] = state | {"step": rest[f"step/{name}"].to(count_device, copy=True)}

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.average.items():
            held = self.weights[name].clone()
            self.weights[name].copy_(average)
            average.copy_(held)


def fresh_state(weight: Tensor) -> dict[str, Tensor]:
    return {key: torch.zeros_like(weight) for key in MOMENTS} | {"step": torch.tensor(0.0)}
