"""Callbacks that count optimizer steps, where Lightning's hooks count batches."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from mev_wan.errors import InputError
from mev_wan.progress import track


class StepCallback(Callback):
    def after_step(self, trainer: Trainer, module: Any) -> None:
        """The weights have just changed. What this logs joins the step's metrics."""

    def between_steps(self, trainer: Trainer, module: Any, last: bool) -> None:
        """The step has also been logged and validated, so every callback's state is up to date."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step, self._stepped = trainer.global_step, False

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step != self._step:
            self._step, self._stepped = trainer.global_step, True
            self.after_step(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._stepped:
            self._stepped = False
            self.between_steps(trainer, module, last=False)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.between_steps(trainer, module, last=True)


class Progress(StepCallback):
    """One bar for the whole run. Logs the learning rate, a step's time, and the share of it spent waiting for data."""

    def __init__(self, first_step: int, steps: int, shown: bool) -> None:
        self.bar = track(range(steps), "Training", initial=first_step, disable=not shown)
        self.waited = self.worked = self.rate = 0.0
        self.mark = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.waited += self._lap()

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        self.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.worked += self._lap()
        super().on_train_batch_end(trainer, module)

    def after_step(self, trainer: Trainer, module: Any) -> None:
        self.bar.set_postfix(loss=float(trainer.callback_metrics["loss"]), refresh=False)
        self.bar.update()
        seconds = self.waited + self.worked
        module.log_dict({"learning_rate": self.rate, "step_seconds": seconds, "data_wait_share": self.waited / seconds})
        module.log("step", float(trainer.global_step))  # Lightning would number the rows from 0, and checkpoints from 1
        self.waited = self.worked = 0.0

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log("step", float(trainer.global_step), sync_dist=True)
        self._lap()

    def teardown(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    on_exception = teardown

    def _lap(self) -> float:
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous


class MovingAverage(StepCallback):
    """Averages the trained weights, and validates with the average. Lightning's own would copy the frozen base too."""

    def __init__(self, decay: float, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        self.decay, self.weights = decay, weights  # a function, since sharding replaces them
        self.average: dict[str, Tensor] = {}
        self._swapped, self._validation = False, ExitStack()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self.live = self.weights()
        self.average = {n: self.average.get(n, w).detach().to(w.device, copy=True) for n, w in self.live.items()}

    def after_step(self, trainer: Trainer, module: Any) -> None:
        step = trainer.global_step
        decay = min(self.decay, step / (step + 9))  # a short memory at first, or the start would linger
        averages = [self.average[name] for name in self.live]  # a sharded checkpoint gives them in another order
        get_ema_multi_avg_fn(decay)(averages, list(self.live.values()), None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the model holds the average, once there is one. Uses may be nested."""
        with ExitStack() as stack:
            if self.average and not self._swapped:
                self._swap()
                stack.callback(self._swap)
            yield

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._validation.enter_context(self.applied())

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._validation.close()

    on_exception = on_validation_end

    @torch.no_grad()
    def _swap(self) -> None:
        self._swapped = not self._swapped
        for name, weight in self.weights().items():
            held = weight.clone()
            weight.copy_(self.average[name])
            self.average[name].copy_(held)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._swapped:  # the model holds the average, and `average` holds the weights
            checkpoint["callbacks"][self.state_key] = {name: w.detach().clone() for name, w in self.weights().items()}
            checkpoint["state_dict"] |= {key: self.average[name].clone() for name, key in module.state_keys().items()}

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.average = state_dict


def refuse_weight_averaging(trainer: Any) -> None:
    if found := [type(callback).__name__ for callback in trainer.callbacks if isinstance(callback, WeightAveraging)]:
        raise InputError(
            f"{found[0]} would copy the frozen base, and lose its average when the run resumes. "
            "To average an adapter's weights, set `ema_decay`, in the recipe or on EventFlowMatching"
        )
