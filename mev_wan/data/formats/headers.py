"""Finding a CSV file's separator and header, below any title, or its columns where it has no header."""

import csv
import re
from collections.abc import Callable, Sequence

from mev_wan.data.formats.cells import per_second
from mev_wan.data.formats.columns import Column, read_header
from mev_wan.errors import InputError

MAX_COLUMNS = 1_000
DELIMITERS = ",;\t|"
_TIME = re.compile(r"\s*-?\d[\d.,:]*\s*")
Lacks = Callable[[Sequence[Column | None]], list[str]]  # what a header still needs


def find_header(head: list[str], lacks: Lacks) -> tuple[int, str, list[str]]:
    """The index of the first line of data, the separator and the names; the nearest miss if nothing fits."""
    lines = [
        (index, delimiter, _split(line, delimiter))
        for index, line in enumerate(head)
        for delimiter in DELIMITERS
        if delimiter in line
    ]
    headers = [
        (missing, index + 1, delimiter, cells)
        for index, delimiter, cells in lines
        if not (missing := len(lacks(read_header(cells)))) or not any(map(_TIME.fullmatch, cells))
    ]
    missing, start, delimiter, names = min(headers, key=lambda header: header[0], default=(0, 0, ",", []))
    if missing == len(lacks([])) or not names:  # no line is anything like a header
        if found := _headerless(lines) or _unnamed(lines, lacks):
            return found
        raise InputError(f"not annotations in a known format; a table needs a header with {', '.join(lacks([]))}")
    if with_units := _with_units(names, _split("".join(head[start : start + 1]), delimiter)):
        return start + 1, delimiter, with_units
    return start, delimiter, names


def _with_units(names: list[str], below: list[str]) -> list[str] | None:
    """The header joined to a row of units under it, if that is what `below` is."""
    units = {
        index: cell.strip(" ()[]").lower()
        for index, (column, cell) in enumerate(zip(read_header(names), below, strict=False))
        if column and column.kind == "time" and cell.strip()
    }
    if not units or not all(per_second(unit) or unit.startswith("frame") for unit in units.values()):
        return None
    return [f"{name} ({units[index]})" if index in units else name for index, name in enumerate(names)]


def _headerless(lines: list[tuple[int, str, list[str]]]) -> tuple[int, str, list[str]] | None:
    """`start,end,caption` or `video,start,end,caption`, by where a row's first two times end."""
    for _, delimiter, cells in lines:
        timed = [bool(_TIME.fullmatch(cell)) for cell in cells]
        width = 4 if len(cells) > 3 and all(timed[1:3]) else 3 if len(cells) > 2 and all(timed[:2]) else 0
        if width:
            for index, _, row in (line for line in lines if line[1] == delimiter):
                if any(map(_TIME.fullmatch, row[:width])):  # a broken row or a marker is data too, to be listed
                    return index, delimiter, ["video", "start", "end", "caption"][-width:]
                if len(row) >= width:  # a header in other words, whose columns may mean anything
                    return None
    return None


def _unnamed(lines: list[tuple[int, str, list[str]]], lacks: Lacks) -> tuple[int, str, list[str]] | None:
    """`start,end,` throughout: LosslessCut's segments before anyone has named them."""
    if lacks(read_header(["start", "end"])):
        return None
    for delimiter in reversed(DELIMITERS):  # the comma last, as it may be decimal
        rows = [(index, cells) for index, used, cells in lines if used == delimiter and cells]
        timed = [index for index, cells in rows if len(cells) == 2 and all(map(_TIME.fullmatch, cells))]
        if 2 * len(timed) > len(rows):
            start = next(index for index, cells in rows if any(map(_TIME.fullmatch, cells)))  # a broken row is listed
            return start, delimiter, ["start", "end", "caption"]
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])[: MAX_COLUMNS + 1]
    except csv.Error:
        return []
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
