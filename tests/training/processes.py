"""Real processes for tests. They fork from one server that has made the imports, which take most of a run's time."""

import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager

import torch

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["mev_wan.training.train", "mev_wan.training.cache.prepare", "pytest"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextmanager
def started(work, *arguments, **environment):
    """A process that runs `work`, a function at a module's top level, and exits with its result."""
    process = _FORKS.Process(target=_run, args=(work, arguments, os.environ | environment, torch.get_num_threads()))
    process.start()
    try:
        yield process
    finally:
        process.kill()


def exit_status(process):
    process.join(300)
    return process.exitcode


def _run(work, arguments, environment, threads):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)  # the number changes the order of sums
    sys.exit(work(*arguments))
