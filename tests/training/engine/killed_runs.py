"""`mev-wan train`, killed by SIGKILL in a write, in a deletion, or at any moment of a step."""

import os
import signal
import threading
import time
from functools import partial

from mev_wan.cli import main
from mev_wan.training.engine import checkpoints, signals


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_write(path, tensors):
    path.write_bytes(b"half a file")
    die()


def die_within_a_step(share, times, *_):
    """From the end of the second step, wait for a share of the time that it took."""
    times.append(time.monotonic())
    if len(times) == 2:
        threading.Timer(share * (times[1] - times[0]), die).start()


def train_until_killed(words, attempt, share):
    if attempt % 5 == 1:
        checkpoints.save_tensors = die_in_mid_write
    elif attempt == 8:
        checkpoints.SafetensorsIO.remove_checkpoint = die
    else:
        signals.StopAndSave.after_step = staticmethod(partial(die_within_a_step, share, []))
    return main(["train", *words])
