"""Stopping on Ctrl-C or a scheduler's signal. The handler only takes note: the run stops after the step under way."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable
from typing import Any

REQUEUE_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)  # Windows has no SIGUSR1
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, REQUEUE_SIGNAL}
_SAME_CTRL_C = 1.0  # seconds: a launcher forwards the signal that its children also get from the terminal

logger = logging.getLogger(__name__)


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.interrupted_at: float | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def listen(self, numbers: Iterable[signal.Signals] = STOP_SIGNALS) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = self._previous or {number: signal.getsignal(number) for number in STOP_SIGNALS}
            for number in numbers:
                signal.signal(number, self._note)

    def close(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        if number != signal.SIGINT:
            return
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop without saving.\n")
        elif time.monotonic() - self.interrupted_at > _SAME_CTRL_C:
            raise KeyboardInterrupt


def requeue_slurm_job() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one task's own id also names the whole array
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if job:
            subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("Job %s was not requeued (%s); submit it again", job, error)
