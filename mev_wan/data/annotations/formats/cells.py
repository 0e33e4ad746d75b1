"""A table's cells as values: numbers in either notation, units of time, and flags."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mev_wan.data.annotations.formats.columns import Column
from mev_wan.data.annotations.labels import TRUTH
from mev_wan.errors import InputError

UNIT_HELP = "name the columns like `Start (s)` or `Start (25 fps)`, or give a `time_unit` such as 25fps or s"

_RATE = re.compile(r"(\d+(?:[.,]\d+)?)\s*fps")
_UNITS = {
    r"ms|msecs?|milliseconds?": 1000.0,
    r"mins?|minutes?": 1 / 60,
    r"s|secs?|seconds?|(h+:)?m+:s+\S*|ss\.msec": 1.0,
}
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:e[-+]?\d+)?", re.IGNORECASE)
_SPACED = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)")  # 1 204,5 and 1'204.5
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_MARKS = {  # in a column's cells, joined by line breaks
    "point": re.compile(r"\n[-+]?\d*\.\d+\n"),
    "comma": re.compile(r"\n(?![1-9]\d{0,2},\d{3}\n)[-+]?\d*,\d+\n"),
    "unsure point": re.compile(r"\n[1-9]\d{0,2}\.\d{3}\n"),
    "unsure comma": re.compile(r"\n[1-9]\d{0,2},\d{3}\n"),
}


def per_second(unit: str) -> float | None:
    """How many of `unit` make a second. None if it is no unit, or frames of no stated rate."""
    unit = unit.strip().lower().removeprefix("in ")
    if rate := _RATE.search(unit):
        return float(rate[1].replace(",", ".")) or None
    return next((count for pattern, count in _UNITS.items() if re.fullmatch(pattern, unit)), None)


class Cells:
    """Reads a column at a time. An empty cell becomes None, and one that cannot be read stays as it is."""

    def __init__(self, delimiter: str | None) -> None:
        self._delimiter = delimiter
        self._marks: dict[str, tuple[int, str]] = {}  # the first line and value in each notation

    def read(self, column: Column, cells: Sequence[Any], lines: Sequence[int]) -> Sequence[Any]:
        if column.kind == "text":
            return [None if cell == "" else cell for cell in cells] if "" in cells else cells
        if column.kind in ("time", "number"):
            return self._numbers(cells, lines)
        read = {"flag": _flag, "integer": _integer, "json": _json}[column.kind]
        if column.kind == "json":
            return [read(cell) for cell in cells]
        try:
            distinct = {cell: read(cell) for cell in set(cells)}
        except TypeError:  # a Parquet column of lists
            return cells
        return list(map(distinct.__getitem__, cells))

    def check_notation(self) -> None:
        """`1,234` is settled by the separator or by the file's other numbers, or else refused."""
        marks = self._marks
        commas = "point" not in marks and (self._delimiter == ";" or "comma" in marks)
        for name, doubt in (("unsure comma", not commas), ("unsure point", "comma" in marks)):
            if doubt and name in marks:
                line, value = marks[name]
                whole, decimal = re.sub("[.,]", "", value), value.replace(",", ".")
                cause = f"{value} could be {decimal} or {whole}"
                raise InputError(f"line {line}: {cause}; write all decimals with a point, and no thousands separators")

    def _numbers(self, cells: Sequence[Any], lines: Sequence[int]) -> Sequence[Any]:
        if self._delimiter is None:
            if str not in set(map(type, cells)):
                return [None if cell != cell else cell for cell in cells]  # pandas stores a hole as NaN
            cells = ["" if cell is None else str(cell) for cell in cells]
        joined = "\n" + "\n".join(cells).replace(" ", "") + "\n"
        for name, pattern in _MARKS.items():
            if name not in self._marks and ("point" in name or "," in joined) and (match := pattern.search(joined)):
                row = min(joined.count("\n", 0, match.start()), len(lines) - 1)
                self._marks[name] = lines[row], match[0].strip()
        if "_" not in joined:  # which float() would swallow
            with suppress(ValueError):
                return list(map(float, cells))
        return [read_number(cell.strip()) for cell in cells]


def read_number(text: str) -> float | str | None:
    """A lone comma is a decimal one. Text that is not a number is returned as it is."""
    text = _SPACED.sub("", text)
    if (grouped := _GROUPED.fullmatch(text)) and text.count(".") + text.count(",") > 1:
        text = text.replace(grouped[1], "")
    if _NUMBER.fullmatch(text):
        with suppress(ValueError):
            return float(text.replace(",", "."))
    return (text.replace(",", ".") if ":" in text else text) or None  # a subtitle's 00:00:01,500


def _flag(cell: Any) -> Any:
    return TRUTH.get(cell.strip().lower(), cell.strip() or None) if isinstance(cell, str) else cell


def _integer(cell: Any) -> Any:
    if not isinstance(cell, str):
        return None if cell != cell else cell
    match = re.fullmatch(r"(-?\d{1,18})(?:[.,]0+)?", cell.strip())  # pandas writes 3.0 in a column with holes
    return int(match[1]) if match else cell.strip() or None


def _json(cell: Any) -> Any:
    try:
        return json.loads(cell) if cell != "" else None
    except (ValueError, TypeError, RecursionError):
        return cell
