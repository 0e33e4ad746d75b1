"""Writing files and folders so that a crash leaves either all of one or none of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PARTIAL = ".partial-"


@contextmanager
def atomic_path(target: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path with `target`'s name. The file or folder made there becomes `target` on success.

    A file at `target` is replaced; a folder that holds anything is not, and raises `OSError`. With `durable` the
    bytes reach the disk before the name does, so the result also survives a crash of the machine.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=PARTIAL) as scratch:
        draft = Path(scratch) / target.name
        yield draft
        for path in (draft, *draft.rglob("*")) if durable else ():
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.replace(target)


def clear_partial(*folders: Path) -> None:
    """Delete the scratch that killed writers left directly in these folders. No other writer may be at work there."""
    for leftover in [path for folder in folders for path in folder.glob(f"{PARTIAL}*")]:
        shutil.rmtree(leftover)


def write_text(target: Path, text: str) -> None:
    with atomic_path(target, durable=True) as draft:
        draft.write_text(text, encoding="utf-8")
