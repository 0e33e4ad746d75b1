"""Run `mev-wan train ARGS` again and again, killing ten runs with SIGKILL. Forks spare each run the imports."""

import os
import random
import signal
import sys
import threading

from mev_wan.cli import main
from mev_wan.training import train  # noqa: F401
from mev_wan.training.engine import checkpoints, signals


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_write(path, tensors):
    path.write_bytes(b"half a file")
    die()


def arrange_death(attempt, delay):
    if attempt % 5 == 1:
        checkpoints.save_tensors = die_in_mid_write
    elif attempt == 8:
        checkpoints.SafetensorsIO.remove_checkpoint = die
    else:
        start = signals.StopAndSave.on_train_start
        signals.StopAndSave.on_train_start = lambda *args: (start(*args), threading.Timer(delay, die).start())


rng = random.Random(0)
for attempt in range(11):
    delay = rng.uniform(0, 0.25)
    if (child := os.fork()) == 0:
        if attempt < 10:
            arrange_death(attempt, delay)
        os._exit(main(["train", *sys.argv[1:]]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
