"""Reading a sheet that a rater has filled in."""

import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from mev_wan.data.annotations import WORKBOOKS
from mev_wan.data.formats.cells import read_number
from mev_wan.data.formats.columns import Column
from mev_wan.data.formats.sheets import open_sheet
from mev_wan.data.labels import TRUTH
from mev_wan.errors import InputError, located
from mev_wan.evaluation.ratings.questions import Item, Key
from mev_wan.evaluation.scoring import BEST, WORST

UNANSWERED = frozenset({"", "-", "?", "n/a", "na", "skip"})
_NEEDED = ("item", "answer")


def read_filled(path: Path, key: Key) -> dict[Item, float]:
    """The questions that have an answer. Rows may be in any order, and other columns are passed over."""
    items, answers, lines = key.items(), dict[Item, float](), dict[Item, int]()
    with located(path):
        for line, name, text in _rows(path):
            with located(f"line {line}"):
                if not text:
                    continue  # unanswered, or a rater's own note
                if (item := items.get(name.lower())) is None:
                    raise InputError(f"the key has no item {reprlib.repr(name)}; is it the key of this sheet?")
                if (answer := _answer(text, item)) is not None:
                    first = lines.setdefault(item, line)
                    if answers.setdefault(item, answer) != answer:
                        raise InputError(f"line {first} gives {name} another answer; give each rater's own file")
        if not answers:
            raise InputError("its answer column is empty")
    return answers


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    if path.suffix.lower() in WORKBOOKS:
        raise InputError("save the sheet as CSV, in UTF-8")
    if path.is_file() and not path.stat().st_size:
        raise InputError("the file is empty")
    with open_sheet(path, _lacks) as sheet:
        keys = [column and column.key for column in sheet.columns]
        for batch in sheet.batches([keys.index(name) for name in _NEEDED]):
            if batch.skipped:
                raise InputError(str(batch.skipped[0]))
            for line, *cells in zip(batch.lines, *batch.cells, strict=True):
                name, text = ("" if cell is None else str(cell).strip() for cell in cells)
                yield line, name, text


def _lacks(columns: Sequence[Column | None]) -> list[str]:
    return [name for name in _NEEDED if not any(column and column.key == name for column in columns)]


def _answer(text: str, item: Item) -> float | None:
    if (word := text.lower().rstrip(".")) in UNANSWERED:
        return None
    number = read_number(word.removesuffix("/5"))
    if item.metric == "btc":
        if not isinstance(number, float) or not WORST <= number <= BEST:
            raise InputError(f"a transition is rated from 1 to 5, not {reprlib.repr(text)}")
        return number
    if (truth := TRUTH.get(word, TRUTH.get(str(read_number(word))))) is None:
        raise InputError(f"the answer must be yes or no, not {reprlib.repr(text)}")
    return float(truth)
