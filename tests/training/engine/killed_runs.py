"""`mev-wan train`, killed by SIGKILL in a write, in a deletion, or after a delay."""

import os
import signal
import threading

from mev_wan.cli import main
from mev_wan.training.engine import checkpoints, signals


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_write(path, tensors):
    path.write_bytes(b"half a file")
    die()


def train_until_killed(words, attempt, delay):
    if attempt % 5 == 1:
        checkpoints.save_tensors = die_in_mid_write
    elif attempt == 8:
        checkpoints.SafetensorsIO.remove_checkpoint = die
    else:
        start = signals.StopAndSave.on_train_start
        signals.StopAndSave.on_train_start = lambda *args: (start(*args), threading.Timer(delay, die).start())
    return main(["train", *words])
