"""Sheets that a stage writes, a person fills in, and a stage reads back."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mev_wan.data.formats.columns import Column
from mev_wan.data.formats.sheets import open_sheet
from mev_wan.data.labels import TRUTH
from mev_wan.errors import InputError
from mev_wan.timeline.fields import located

KEY = "key"  # says what a row is about, as a spreadsheet may turn a video's name into a number or a date

_YES = ("x", "ok", "✓", "✔", "☑", "wahr", "vrai", "verdadero", "vero", "ja", "oui", "sí", "si")
_NO = ("☐", "falsch", "faux", "falso", "nein", "non")  # a spreadsheet translates true and false when it saves
_ANSWERS = TRUTH | dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_KEY = re.compile(r"k([0-9a-f]{12})-([0-9a-f]{12})")


class Row(NamedTuple):
    place: str
    key: tuple[str, str]
    cells: dict[str, str]  # by the column's name in snake case, with each run of white space as one space

    def answer(self, column: str) -> bool | None:
        """None for an empty cell."""
        if (truth := yes_or_no(text := self.cells[column])) is None and text:
            raise InputError(f"{self.place}: {column} is {text!r}; write yes or no, or leave it empty")
        return truth


def yes_or_no(text: str) -> bool | None:
    return _ANSWERS.get(text.lower())


def plain_text(text: str) -> str:
    return " ".join(text.split())


def short_digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]


def row_key(first: str, second: str) -> str:
    """Of two short digests. The letter keeps a spreadsheet from reading it as a number."""
    return f"k{first}-{second}"


def read_rows(path: Path, needed: Sequence[str]) -> list[Row]:
    """A row that cannot be read is an error, since it may hold a person's answer."""

    def lacks(columns: Sequence[Column | None]) -> list[str]:
        return [name for name in (*needed, KEY) if all(not column or column.key != name for column in columns)]

    rows = []
    with located(path), open_sheet(path, lacks) as sheet:
        names = {index: column.key for index, column in enumerate(sheet.columns) if column}
        for batch in sheet.batches(list(names)):
            if batch.skipped:
                raise InputError(str(batch.skipped[0]))
            for line, *values in zip(batch.lines, *batch.cells, strict=True):
                texts = [plain_text("" if value is None else str(value)) for value in values]
                cells = dict(zip(names.values(), texts, strict=True))
                if key := _KEY.fullmatch(cells[KEY].lower()):
                    rows.append(Row(f"{path}: {sheet.line_name} {line}", (key[1], key[2]), cells))
                elif any(cells[name] for name in (*needed, KEY)):  # else a remark below the table
                    raise InputError(f"{sheet.line_name} {line}: the {KEY} is {cells[KEY]!r}, which is not as written")
    return rows
