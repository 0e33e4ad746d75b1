"""Sheets that a stage writes, a person fills in, and a stage reads back."""

import csv
import re
from collections.abc import Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from mev_wan.data.annotations.formats.columns import read_header
from mev_wan.data.annotations.formats.sheets import HEADER_LINES, checked_header, csv_rows, find_header, needing
from mev_wan.data.annotations.labels import TRUTH
from mev_wan.errors import InputError, located
from mev_wan.files.content import hash_value
from mev_wan.files.documents import open_text
from mev_wan.files.spreadsheet import from_text

KEY = "key"  # identifies a row, since a spreadsheet may turn a video's name into a number or a date

_YES = ("x", "ok", "✓", "✔", "☑", "wahr", "vrai", "verdadero", "vero", "ja", "oui", "sí", "si")
_NO = ("☐", "falsch", "faux", "falso", "nein", "non")  # a spreadsheet translates true and false when it saves
_ANSWERS = TRUTH | dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_KEY = re.compile(r"k([0-9a-f]{12})-([0-9a-f]{12})")


class Row(NamedTuple):
    place: str
    key: tuple[str, str]
    cells: dict[str, str]  # by the column's name in snake case, with each run of white space as one space
    position: int  # in its sheet's `body`

    def answer(self, column: str) -> bool | None:
        """None for an empty cell."""
        if (truth := yes_or_no(text := self.cells[column])) is None and text:
            raise InputError(f"{self.place}: {column} is {text!r}; write yes or no, or leave it empty")
        return truth


class AnswerSheet(NamedTuple):
    """`title`, `header` and `body` are every cell as it was saved, remarks included."""

    title: list[list[str]]
    header: list[str]
    body: list[list[str]]
    rows: list[Row]  # those with a key


def yes_or_no(text: str) -> bool | None:
    return _ANSWERS.get(text.lower())


def plain_text(text: str) -> str:
    return " ".join(text.split())


def short_digest(*facts: object) -> str:
    return hash_value(facts, sort_keys=False)[:12]


def row_key(first: str, second: str) -> str:
    """Joins two short digests. The letter keeps a spreadsheet from reading it as a number."""
    return f"k{first}-{second}"


def column_names(header: Sequence[str]) -> list[str]:
    return [column.key if column else "" for column in read_header(header)]


def read_sheet(path: Path, needed: Sequence[str]) -> AnswerSheet:
    """A row with an answer and no key is an error. Any other row or cell may hold a remark."""
    lacks = needing(*needed, KEY)
    with located(path), open_text(path) as file:
        start, delimiter, header = find_header(head := list(islice(file, HEADER_LINES)), lacks)
        checked_header(header, lacks)
        title = [next(csv.reader([line], delimiter=delimiter), []) for line in head[: start - 1]]
        sheet, names = AnswerSheet(title, header, [], []), column_names(header)
        key_is_last = names.index(KEY) > max(map(names.index, needed))  # then a spilled cell breaks the key
        for line, raw in csv_rows(chain(head[start:], file), delimiter, start):
            values = list(map(from_text, raw))
            cells = dict(zip(names, chain(map(plain_text, values), repeat("")), strict=False))
            if key := _KEY.fullmatch(cells[KEY].lower()):
                if not key_is_last and "".join(values[len(names) :]).strip():
                    raise InputError(f"line {line}: has more cells than the header; quote text with {delimiter!r}")
                sheet.rows.append(Row(f"{path}: line {line}", (key[1], key[2]), cells, len(sheet.body)))
            elif values != header and any(cells[name] for name in (*needed, KEY)) and not _is_remark(values):
                raise InputError(f"line {line}: the {KEY} is {cells[KEY]!r}, which is not as written")
            sheet.body.append(values)
    return sheet


def _is_remark(values: Sequence[str]) -> bool:
    first, *others = filter(None, map(str.strip, values))
    return not others and yes_or_no(first) is None
