"""Writing CSV that a spreadsheet opens without running any of it."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from mev_wan.files.atomic import atomic_path

_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a leading apostrophe keeps such a cell text in a spreadsheet


def write_table(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]], bom: bool = True) -> None:
    """Written atomically. None is an empty cell, and numbers stay numbers.

    Without the `bom` Excel misreads accents; with it, a script's `csv.DictReader` misreads the first column's name.
    """
    encoding = "utf-8-sig" if bom else "utf-8"
    with (
        atomic_path(Path(path)) as draft,
        draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(as_text, row) for row in chain([header], rows))


def as_text(cell: object) -> object:
    """An apostrophe before text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell
