"""Stopping on Ctrl-C, a scheduler's signal or a time limit: the step under way ends, and a checkpoint is saved."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Timer

from mev_wan.errors import StoppedError
from mev_wan.training.engine.callbacks import StepCallback
from mev_wan.training.engine.checkpoints import Checkpoints, last_position

REQUEUE_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)  # Windows has no SIGUSR1
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, REQUEUE_SIGNAL}
_SAME_CTRL_C = 1.0  # seconds: a launcher forwards the signal that its children also get from the terminal

logger = logging.getLogger(__name__)


class StopAndSave(StepCallback):
    """Lightning's own handlers stop in mid-step, and so lose accumulated gradients. These only record the signal."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.signal = checkpoints, 0
        self.interrupted_at: float | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around `fit`. Ctrl-C is noted from the start: raised inside TensorBoard's queue, it hangs the writer."""
        previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        _handle({signal.SIGINT: self._note})
        try:
            yield
        except (StoppedError, SystemExit) as error:  # Lightning turns a KeyboardInterrupt into exit(1)
            if self.interrupted_at is None:
                raise
            step = last_position(self.checkpoints.run).step
            unsaved = f"stopped without saving; the same command goes on from step {step}"
            logger.warning("%s", error if isinstance(error, StoppedError) else unsaved)
            raise KeyboardInterrupt from None
        finally:
            _handle(previous)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        _handle(dict.fromkeys(STOP_SIGNALS, self._note))  # only now, to replace Lightning's

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        super().on_train_batch_end(trainer, module)
        if trainer.should_stop:  # from a timer it is a pause, and from any other callback the run's end
            left = [timer.time_remaining() for timer in trainer.callbacks if isinstance(timer, Timer)]  # type: ignore[attr-defined]
            if trainer.strategy.broadcast(any(seconds is not None and seconds <= 0 for seconds in left)):
                self.signal, trainer.should_stop = self.signal or signal.SIGTERM, False
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # so that Lightning validates the last step, whatever the interval

    def between_steps(self, trainer: Trainer, module: Any, last: bool) -> None:
        flags = torch.tensor([self.signal == REQUEUE_SIGNAL, self.signal != 0], device=module.device).float()
        requeue, stop = trainer.strategy.reduce(flags, reduce_op="sum").tolist()  # all ranks must stop together
        if stop and not last:
            self.checkpoints.save(trainer, module)
            if requeue and trainer.is_global_zero:
                requeue_slurm_job()
            place = f"step {trainer.global_step} of {trainer.max_steps}"
            raise StoppedError(f"stopped and saved at {place}; the same command goes on from there")

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        if number != signal.SIGINT:
            return
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
            message = "Stopping after this step. Press Ctrl-C again to stop without saving."
            threading.Thread(target=logger.warning, args=[message]).start()  # this may have interrupted a write
        elif time.monotonic() - self.interrupted_at > _SAME_CTRL_C:
            raise KeyboardInterrupt


def outlive_stop_signals(_: int) -> None:
    """For a loader's workers. SLURM and Ctrl-C signal every process of a job, and the step still needs its batches."""
    _handle(dict.fromkeys(STOP_SIGNALS, signal.SIG_IGN))


def _handle(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)


def requeue_slurm_job() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one task's own id also names the whole array
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if job:
            subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("Job %s was not requeued (%s); submit it again", job, error)
