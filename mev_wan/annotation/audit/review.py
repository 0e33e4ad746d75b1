"""What a person gets to review pairs: a sheet for the answers, and a page of matching frames."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from PIL import Image

from mev_wan.annotation.answer_sheets import KEY, AnswerSheet, Row, column_names, read_sheet, row_key, short_digest
from mev_wan.annotation.audit.search import Pair
from mev_wan.annotation.videos import fitted_size
from mev_wan.data import Footage, Splits, Take
from mev_wan.errors import InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.spreadsheet import write_table

LONG_SIDE = 400  # pixels
SAME = "same"
COLUMNS = ("pair", "video_a", "split_a", "video_b", "split_b", "similarity", "shared", SAME, "note", KEY)
_FIGURE_OR_SPLIT = re.compile(r"[\d.,]+|train|validation|test")


class PairSheet:
    """All that a person has written stays where it is. Only untouched rows are ever removed."""

    def __init__(self, path: Path, splits: Splits) -> None:
        self.path = path
        self.answers: dict[tuple[str, str], bool] = {}
        self._sheet = read_sheet(path, [SAME]) if path.exists() else AnswerSheet([], list(COLUMNS), [], [])
        self._names = column_names(self._sheet.header)
        ids = {short_digest(id): id for id in splits.videos}
        for row in self._sheet.rows:
            answer = row.answer(SAME)
            if answer is not None and ids.keys() >= set(row.key):  # a withdrawn video's rows are ignored
                first, second = sorted(ids[digest] for digest in row.key)
                if self.answers.setdefault((first, second), answer) != answer:
                    raise InputError(f"{row.place}: an earlier row gives {first} and {second} the other answer")

    def update(self, pairs: Sequence[Pair], splits: Splits) -> list[str]:
        """List these unanswered pairs, and give each one's number. The file is left alone if it lists just those."""
        title, header, body, rows = self._sheet
        numbers = {row_key(*row.key): row.cells.get("pair", "") for row in rows}
        highest = max((int(number) for number in numbers.values() if number.isdecimal()), default=0)
        wanted = {row_key(short_digest(pair.first), short_digest(pair.second)): pair for pair in pairs}
        gone = {row.position for row in rows if row_key(*row.key) not in wanted and self._is_untouched(row)}
        if missing := [name for name in COLUMNS if name not in self._names]:  # after any unnamed remarks
            header = [*header, *[""] * (max(map(len, [header, *body])) - len(header)), *missing]
        names, added = column_names(header), []
        for key, pair in wanted.items():
            if key not in numbers:
                numbers[key] = str(highest := highest + 1)
                sides = pair.first, splits.of(pair.first), pair.second, splits.of(pair.second)
                values = numbers[key], *sides, f"{pair.similarity:.3f}", f"{pair.shared:.2f}", "", "", key
                added.append(list(map(dict(zip(COLUMNS, values, strict=True)).get, names)))
        if added or gone or not self.path.exists():
            first, *rest = *title, header
            kept = [cells for position, cells in enumerate(body) if position not in gone]
            write_table(self.path, first, [*rest, *added, *kept])
        return [numbers[key] for key in wanted]

    def _is_untouched(self, row: Row) -> bool:
        cells = zip_longest(self._names, self._sheet.body[row.position], fillvalue="")
        return all(
            name in COLUMNS
            and name not in (SAME, "note")
            and (name == KEY or _FIGURE_OR_SPLIT.fullmatch(text) or short_digest(text) in row.key)
            for name, text in cells
            if text.strip()
        )


def save_picture(folder: Path, footage: Footage, take: Take, time: float, content: object) -> str:
    """The address of this frame's picture, for a page in `folder`. `content` changes when the take's pixels do."""
    name = f"pictures/{short_digest(content, time)}.jpg"
    if not (folder / name).exists():
        (pixels,) = footage.read(take, [time], *fitted_size(footage, take, LONG_SIDE))
        with atomic_path(folder / name) as draft:
            Image.fromarray(pixels).save(draft, quality=85)
    return name
