"""One progress display for all long work."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


class Progress(NamedTuple):
    """How far `generate` has come."""

    stage: Literal["loading", "denoising", "written"]
    done: int  # denoising steps, over all of the call's videos
    total: int
    video: Path | None = None  # the one that has just been written
    settings: str = ""  # its seed and settings, in one line


def track(items: Iterable[Item], description: str, **options: Any) -> "tqdm[Item]":
    """tqdm, as diffusers and Lightning use. A log file gets a line every few seconds, not ten a second."""
    return tqdm(items, desc=description, mininterval=0.1 if sys.stderr.isatty() else 5.0, **options)


def say(line: str) -> None:
    """For commands: a line on standard error that leaves any progress bar whole."""
    tqdm.write(line, sys.stderr)
