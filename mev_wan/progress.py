"""One progress display for all long work."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def track(items: Iterable[Item], description: str, **options: Any) -> "tqdm[Item]":
    """tqdm, as diffusers and Lightning use. A log file gets a line every few seconds, not ten a second."""
    return tqdm(items, desc=description, mininterval=0.1 if sys.stderr.isatty() else 5.0, **options)


def say(line: str) -> None:
    """For commands: a line on standard error that leaves any progress bar whole."""
    tqdm.write(line, sys.stderr)
