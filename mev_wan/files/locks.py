"""Keeping two jobs away from one folder or file. A lock dies with its process, and forked workers do not inherit it."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zlib import crc32

from mev_wan.errors import InputError

_held: dict[Path, object] = {}  # the system's locks do not keep one process's threads apart


@contextmanager
def locked(folder: Path, job: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        if not _acquire(lock):
            raise InputError(f"{folder}: another {job} is writing to it")
        yield


@contextmanager
def locked_name(target: Path, job: str) -> Iterator[None]:
    """Lock the name of a file that is yet to be written. The lock file is removed afterwards."""
    path, refusal = target.with_name(f".lock-{crc32(os.fsencode(target.name)):08x}"), f"another {job} is writing it"
    if _held.setdefault(key := path.resolve(), mine := object()) is not mine:
        raise InputError(f"{target}: {refusal}")
    try:
        with path.open("a") as lock:
            # Its last holder may have deleted the file between our opening and our locking it.
            if not (_acquire(lock) and path.exists() and os.path.samestat(path.stat(), os.fstat(lock.fileno()))):
                raise InputError(f"{target}: {refusal}")
            try:
                yield
            finally:
                if sys.platform == "win32":  # it cannot delete an open file
                    lock.close()
                path.unlink(missing_ok=True)
    finally:
        del _held[key]


def _acquire(lock: IO[str]) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # other errors: a cluster file system with no locks
    return True
