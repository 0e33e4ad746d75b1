"""What happens between optimizer steps: the moving average, checkpoints, and stopping on a signal or on divergence."""

import signal
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from lightning import Callback, Trainer
from torch import Tensor

from mev_wan.errors import DivergenceError, InputError, StoppedError
from mev_wan.models.adapters.settings import AdapterConfig
from mev_wan.models.adapters.weights import PROBE, save_adapter
from mev_wan.training.module import EventFlowMatching
from mev_wan.training.run_folder import Position, RunFolder
from mev_wan.training.signals import REQUEUE_SIGNAL, StopRequest, requeue_slurm_job
from mev_wan.training.state import TrainingState


class Monitor(Protocol):
    def after_step(self, module: EventFlowMatching, state: TrainingState, loss: float) -> dict[str, float]:
        """Look at the run, on every rank, and return what to log."""


class Supervisor(Callback):
    def __init__(
        self, folder: RunFolder, config: AdapterConfig, probe: Tensor, batches_a_step: int, monitors: Sequence[Monitor]
    ) -> None:
        self.folder, self.config, self.probe, self.monitors = folder, config, probe, monitors
        self.position, self.batches_a_step = folder.position(), batches_a_step
        self.stop = StopRequest()
        self.losses: list[Tensor] = []
        self.asked_to_stop = False
        # Whether the latest checkpoint's weights have yet to give a finite loss, with an older one to fall back on.
        self.unproven = len(folder.checkpoints()) > 1

    def fit(self, trainer: Trainer, module: Any, batches: Iterable[Any]) -> None:
        """Ctrl-C is noted like any signal: raised inside TensorBoard's queue, it would hang the writer's thread."""
        self.stop.listen([signal.SIGINT])
        try:
            trainer.fit(module, batches)
        except (StoppedError, SystemExit) as error:  # Lightning turns a KeyboardInterrupt into exit(1)
            if self.stop.interrupted_at is None:
                raise
            unsaved = f"stopped without saving; the same command goes on from step {self.folder.position().step}"
            print(f"mev-wan: {error if isinstance(error, StoppedError) else unsaved}", file=sys.stderr)
            raise KeyboardInterrupt from None
        finally:
            self.stop.close()
        if self.position.step != module.steps:
            raise StoppedError(
                f"Lightning ended the run at step {self.position.step} of {module.steps}, with no result"
            )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.strategy.broadcast(self.position) != self.position:
            raise InputError(f"{self.folder.path}: the ranks see different checkpoints; all must share this folder")
        self._take_state(module, trainer.optimizers[0])
        if self.position.step:
            if self.position.loss_scaler:
                trainer.precision_plugin.load_state_dict(self.position.loss_scaler)
            # Lightning restores its counters only from its own pickles.
            loop = trainer.fit_loop.epoch_loop
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = self.position.step
            loop._batches_that_stepped = self.position.step
        self.stop.listen()  # only now, to replace Lightning's handlers, which would save in mid-step

    def _take_state(self, module: Any, optimizer: torch.optim.Optimizer) -> None:
        self.state = TrainingState(module.transformer, optimizer, module.recipe.ema_decay)
        if self.position.step:
            self.state.restore(*self.folder.load())

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].detach())  # each is already divided by the number to accumulate
        # Lightning's timer may ask to stop in mid-accumulation, and its loop would then end with nothing saved.
        self.asked_to_stop, trainer.should_stop = self.asked_to_stop or trainer.should_stop, False
        if trainer.global_step == self.position.step:
            return
        step = trainer.global_step
        self.position = Position(step=step, batches=self.position.batches + self.batches_a_step)
        loss, requeue, stop = self._agree(trainer)
        if not torch.tensor(loss).isfinite():
            self._diverged(trainer, f"the loss is {loss} at step {step}")
        if self.unproven and trainer.is_global_zero:
            for old in self.folder.checkpoints()[: -module.recipe.keep_checkpoints]:
                self.folder.remove(old)
        self.unproven = False
        self.state.update_average(step)

        finished = step == module.steps
        stop = stop and not finished
        if finished or stop or step % module.recipe.save_every == 0:
            self._save(trainer, finished)
        if stop:
            if requeue and trainer.is_global_zero:
                requeue_slurm_job()
            raise StoppedError(
                f"stopped and saved at step {step} of {module.steps}; the same command goes on from there"
            )

        metrics = {"loss": loss, "learning_rate": module.learning_rate(step - 1)}
        for monitor in self.monitors:
            metrics |= monitor.after_step(module, self.state, loss)
        if step % max(1, trainer.log_every_n_steps) == 0 or any("loss" in name for name in metrics.keys() - {"loss"}):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)

    def _agree(self, trainer: Trainer) -> tuple[float, bool, bool]:
        """The step's loss, and whether any rank was signalled: all ranks must take the same turn."""
        loss = torch.stack(self.losses).float().sum()
        self.losses.clear()
        flags = loss.new_tensor([self.stop.signal == REQUEUE_SIGNAL, self.stop.signal != 0 or self.asked_to_stop])
        mean, requeue, stop = trainer.strategy.reduce(torch.cat([loss[None], flags]), reduce_op="mean").tolist()
        return mean, requeue > 0, stop > 0

    def _save(self, trainer: Trainer, finished: bool) -> None:
        adapter = self.state.adapter() | {PROBE: self.probe}
        if not all(weight.isfinite().all() for weight in adapter.values()):
            self._diverged(trainer, f"the weights are not finite after step {self.position.step}")
        rest = {} if finished else self.state.rest()
        if trainer.is_global_zero:
            if finished:
                save_adapter(self.folder.adapter, self.config, adapter)
            else:
                self.folder.save(self._saved_position(trainer), self.config, adapter, rest)
        self.unproven = True
        trainer.strategy.barrier()

    def _saved_position(self, trainer: Trainer) -> Position:
        return self.position.model_copy(update={"loss_scaler": trainer.precision_plugin.state_dict()})

    def _diverged(self, trainer: Trainer, cause: str) -> None:
        if self.unproven and trainer.is_global_zero:
            self.folder.remove(self.folder.checkpoints()[-1])
        trainer.strategy.barrier()
        saved = self.folder.checkpoints()
        kept = f"the last good checkpoint is {saved[-1]}" if saved else "no checkpoint had been saved"
        raise DivergenceError(f"training diverged: {cause}; {kept}. Try a lower optimizer.learning_rate")
