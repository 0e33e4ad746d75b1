"""Reading a stage's input, and listing what is left out."""

import sys
from pathlib import Path

from mev_wan.data import Skipped, Take, read_annotations
from mev_wan.errors import InputError


def read_input(path: Path, time_unit: str | None = None) -> list[Take]:
    """A stage's input, with the events that have no caption yet. What is left out is listed on standard error."""
    skipped: list[Skipped] = []
    takes = read_annotations(path, skipped.append, time_unit=time_unit, uncaptioned=True)
    list_failures(skipped, len(takes))
    return takes


def read_earlier(out: Path) -> list[Take]:
    """What a stage is about to replace."""
    try:
        return read_input(out) if out.is_file() else []
    except InputError:  # it holds no takes. A file that is not as a stage left it is refused when writing.
        return []


def list_failures(failed: list[Skipped], done: int) -> None:
    """Print them all on standard error, or fail with the first if nothing else is left."""
    if failed and not done:
        raise InputError(f"nothing is usable. The first of {len(failed):,} faults: {failed[0]}")
    if failed:
        print(f"Left out {len(failed):,}:", *failed, sep="\n  ", file=sys.stderr)


def printable(text: object) -> str:
    """A file's name need not be UTF-8, but JSON must."""
    return str(text).encode(errors="backslashreplace").decode()
