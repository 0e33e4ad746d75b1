"""A table's cells as values (numbers in either notation, flags, integers and JSON), and its rows as fields."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mev_wan.data.annotations.formats.columns import EXTRA, Column, column_named
from mev_wan.data.annotations.formats.entries import Fields
from mev_wan.data.annotations.formats.sheets import Sheet, needing, open_sheet
from mev_wan.data.annotations.labels import SCORE_PREFIX, SCORES, TRUTH
from mev_wan.data.annotations.takes import Skipped
from mev_wan.errors import InputError

Table = dict[Column, Sequence[Any]]
Marks = dict[str, tuple[int, str]]  # for each notation of `_MARKS`, the first line and value in it

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:e[-+]?\d+)?", re.IGNORECASE)
_SPACED = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)")  # 1 204,5 and 1'204.5
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_MARKS = {  # in a column's cells, joined by line breaks
    "point": re.compile(r"\n[-+]?\d*\.\d+\n"),
    "comma": re.compile(r"\n(?![1-9]\d{0,2},\d{3}\n)[-+]?\d*,\d+\n"),
    "unsure point": re.compile(r"\n[1-9]\d{0,2}\.\d{3}\n"),
    "unsure comma": re.compile(r"\n[1-9]\d{0,2},\d{3}\n"),
}


def read_columns(sheet: Sheet, columns: Sequence[Column]) -> Iterator[tuple[Sequence[int], Table, Sequence[Skipped]]]:
    """Some rows at a time. An empty cell becomes None, and one that cannot be read stays as it is.

    `1,234` is settled by the separator or by the file's other numbers, or else refused at the end.
    """
    marks: Marks = {}
    for lines, cells, skipped in sheet.batches([sheet.columns.index(column) for column in columns]):
        table = {
            column: _numbers(own, lines, marks, sheet) if column.kind in ("time", "number") else _values(own, column)
            for column, own in zip(columns, cells, strict=True)
        }
        yield lines, table, skipped
    commas = "point" not in marks and (sheet.delimiter == ";" or "comma" in marks)
    for name, doubt in (("unsure comma", not commas), ("unsure point", "comma" in marks)):
        if doubt and name in marks:
            line, value = marks[name]
            cause = f"{value} could be {value.replace(',', '.')} or {re.sub('[.,]', '', value)}"
            raise InputError(f"line {line}: {cause}; write all decimals with a point, and no thousands separators")


def read_rows(path: Path, needed: Sequence[str], wants: Callable[[Column], bool]) -> Iterator[tuple[int, Fields]]:
    """Each row's line, and its cells in the needed and the wanted columns. No rows, if no column is wanted."""
    with open_sheet(path, needing(*needed)) as sheet:
        wanted = [column for column in sheet.columns if column and wants(column)]
        columns = list(dict.fromkeys([*map(column_named, needed), *wanted]))
        for lines, table, skipped in read_columns(sheet, columns) if wanted else ():
            if skipped:
                raise InputError(str(skipped[0]))
            cells = {SCORE_PREFIX * (column.owner == "scores") + column.key: table[column] for column in columns}
            yield from zip(lines, _rows(cells, len(lines)), strict=True)


def event_fields(table: Table, count: int) -> list[Fields]:
    """Each row's event, as MEV's JSON has it."""
    events = {column.key: values for column, values in table.items() if column.owner == "event"}
    if scores := {column.key: values for column, values in table.items() if column.owner == "scores"}:
        nested = scores.pop("scores", [None] * count)  # Parquet can hold MEV's mapping itself
        events[SCORES] = [flat or whole for flat, whole in zip(_rows(scores, count), nested, strict=True)]
    rows = _rows(events, count)
    if EXTRA in events:
        for row in rows:
            row.update(pop_extra(row))
    return rows


def pop_extra(fields: Fields) -> Fields:
    """Take out the values that had no column. A mapping among them completes the one that the columns made."""
    if not isinstance(fields.get(EXTRA), dict):
        return {}
    return {
        key: fields[key] | value if isinstance(value, dict) and isinstance(fields.get(key), dict) else value
        for key, value in fields.pop(EXTRA).items()
    }


def _rows(columns: dict[str, Sequence[Any]], count: int) -> list[Fields]:
    """Each row's cells by key, without the empty ones."""
    rows: list[Fields] = [{} for _ in range(count)]
    for key, values in columns.items():
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[key] = value
    return rows


def _values(cells: Sequence[Any], column: Column) -> Sequence[Any]:
    if column.kind == "text":
        return [None if cell == "" else cell for cell in cells] if "" in cells else cells
    if column.kind == "json":
        return list(map(_json, cells))
    try:
        return list(map(cache(_flag if column.kind == "flag" else _integer), cells))
    except TypeError:  # a Parquet column of lists
        return cells


def _numbers(cells: Sequence[Any], lines: Sequence[int], marks: Marks, sheet: Sheet) -> Sequence[Any]:
    """Adds to `marks` the notations that it meets."""
    if sheet.delimiter is None:
        if str not in set(map(type, cells)):
            return [None if cell != cell else cell for cell in cells]  # pandas stores a hole as NaN
        cells = ["" if cell is None else str(cell) for cell in cells]
    joined = "\n" + "\n".join(cells).replace(" ", "") + "\n"
    for name, pattern in _MARKS.items():
        if name not in marks and ("point" in name or "," in joined) and (match := pattern.search(joined)):
            marks[name] = lines[min(joined.count("\n", 0, match.start()), len(lines) - 1)], match[0].strip()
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
