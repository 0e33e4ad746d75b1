"""A table's cells as values (numbers in either notation, flags, integers and JSON), and its rows as fields."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import call
from pathlib import Path
from typing import Any

from mev_wan.data.annotations.formats.columns import EXTRA, Column, column_named
from mev_wan.data.annotations.formats.entries import Fields
from mev_wan.data.annotations.formats.sheets import Sheet, needing, open_sheet
from mev_wan.data.annotations.labels import SCORE_PREFIX, SCORES, TRUTH
from mev_wan.data.annotations.takes import Skipped
from mev_wan.errors import InputError

Cells = dict[Column, Any]  # of one row, without the empty ones

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:e[-+]?\d+)?", re.IGNORECASE)
_SPACED = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)")  # 1 204,5 and 1'204.5
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_NOTATION = re.compile(  # a mark before exactly three digits may be decimal, or may separate thousands
    r"[1-9]\d{0,2}(?:(?P<unsure_point>\.)|(?P<unsure_comma>,))\d{3}|[-+]?\d*(?:(?P<point>\.)|(?P<comma>,))\d+"
)


def read_cells(sheet: Sheet, columns: Sequence[Column]) -> Iterator[tuple[int, Cells] | Skipped]:
    """Each row's line and values. A cell that cannot be read stays as it is.

    `1,234` is settled by the separator or by the file's other numbers, or else refused at the end.
    """
    notations: dict[str | None, tuple[int, str]] = {}  # the first line and cell that use each

    def number(cell: Any) -> Any:
        if not isinstance(cell, str):
            return None if cell != cell else cell  # pandas stores a missing value as NaN
        if match := _NOTATION.fullmatch(cell.replace(" ", "")):
            notations.setdefault(match.lastgroup, (line, match[0]))
            return float(match[0].replace(",", "."))
        return read_number(cell.strip())

    by_kind = {"text": _text, "time": number, "number": number, "integer": _integer, "flag": _flag, "json": _json}
    readers = [by_kind[column.kind] for column in columns]
    for row in sheet.rows([sheet.columns.index(column) for column in columns]):
        if isinstance(row, Skipped):
            yield row
        else:
            line, cells = row
            values = zip(columns, map(call, readers, cells), strict=True)
            yield line, {column: value for column, value in values if value is not None}
    commas = notations.keys().isdisjoint(("point", "unsure_point")) and (sheet.delimiter == ";" or "comma" in notations)
    for name, doubt in (("unsure_comma", not commas), ("unsure_point", "comma" in notations)):
        if doubt and name in notations:
            line, value = notations[name]
            cause = f"{value} could be {value.replace(',', '.')} or {re.sub('[.,]', '', value)}"
            raise InputError(f"line {line}: {cause}; write all decimals with a point, and no thousands separators")


def read_rows(path: Path, needed: Sequence[str], wants: Callable[[Column], bool]) -> Iterator[tuple[int, Fields]]:
    """Each row's line, and its cells in the needed and the wanted columns. No rows, if no column is wanted."""
    with open_sheet(path, needing(*needed)) as sheet:
        wanted = [column for column in sheet.columns if column and wants(column)]
        columns = list(dict.fromkeys([*map(column_named, needed), *wanted]))
        for row in read_cells(sheet, columns) if wanted else ():
            if isinstance(row, Skipped):
                raise InputError(str(row))
            line, cells = row
            yield line, {SCORE_PREFIX * (column.owner == "scores") + column.key: cells[column] for column in cells}


def event_fields(cells: Cells) -> Fields:
    """A row's event, as MEV's JSON has it."""
    event = {column.key: value for column, value in cells.items() if column.owner == "event"}
    if scores := {column.key: value for column, value in cells.items() if column.owner == "scores"}:
        nested = scores.pop("scores", None)  # Parquet can hold MEV's mapping itself
        event[SCORES] = scores or nested
    event.update(pop_extra(event))
    return event


def pop_extra(fields: Fields) -> Fields:
    """Take out the values that had no column. A mapping among them completes the one that the columns made."""
    if not isinstance(fields.get(EXTRA), dict):
        return {}
    return {
        key: fields[key] | value if isinstance(value, dict) and isinstance(fields.get(key), dict) else value
        for key, value in fields.pop(EXTRA).items()
    }


def read_number(text: str) -> float | str | None:
    """A lone comma is a decimal one. Text that is not a number is returned as it is."""
    text = _SPACED.sub("", text)
    if (grouped := _GROUPED.fullmatch(text)) and text.count(".") + text.count(",") > 1:
        text = text.replace(grouped[1], "")
    if _NUMBER.fullmatch(text):
        with suppress(ValueError):
            return float(text.replace(",", "."))
    return (text.replace(",", ".") if ":" in text else text) or None  # a subtitle's 00:00:01,500


def _text(cell: Any) -> Any:
    return None if cell == "" else cell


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
