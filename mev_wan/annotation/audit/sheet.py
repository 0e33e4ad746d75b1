"""The sheet of pairs, on which a person says which are the same video."""

from collections.abc import Sequence
from pathlib import Path

from mev_wan.annotation.answer_sheets import KEY, read_rows, row_key, short_digest
from mev_wan.annotation.audit.search import Pair
from mev_wan.data import Splits
from mev_wan.data.spreadsheet import write_table
from mev_wan.errors import InputError

SAME = "same"
COLUMNS = ("pair", "video_a", "split_a", "video_b", "split_b", "similarity", "shared", SAME, "note", KEY)


class PairSheet:
    """A row that a person has written in stays for good, and keeps its number."""

    def __init__(self, path: Path, splits: Splits) -> None:
        self.path = path
        self.answers: dict[tuple[str, str], bool] = {}
        self._rows = read_rows(path, [SAME]) if path.exists() else []
        ids = {short_digest(id): id for id in splits.videos}
        for row in self._rows:
            answer = row.answer(SAME)
            if answer is not None and ids.keys() >= set(row.key):  # else a video has been withdrawn since
                first, second = sorted(ids[digest] for digest in row.key)
                if self.answers.setdefault((first, second), answer) != answer:
                    raise InputError(f"{row.place}: an earlier row gives {first} and {second} the other answer")

    def update(self, pairs: Sequence[Pair], splits: Splits) -> list[str]:
        """List these unanswered pairs, and give each one's number. The file is left alone if it lists just those."""
        rows = {row_key(*row.key): row.cells for row in self._rows}
        listed = set(rows)
        highest = max((int(cells["pair"]) for cells in rows.values() if cells.get("pair", "").isdecimal()), default=0)
        ours = set(COLUMNS) - {SAME, "note"}
        kept = {key: cells for key, cells in rows.items() if any(cells[name] for name in cells.keys() - ours)}
        unanswered = {}
        for pair in pairs:
            key = pair_key(pair)
            if not (number := rows.get(key, {}).get("pair")):
                number = str(highest := highest + 1)
            sides = pair.first, splits.of(pair.first), pair.second, splits.of(pair.second)
            ours_now = zip(COLUMNS, (number, *sides, f"{pair.similarity:.3f}", f"{pair.shared:.2f}"), strict=False)
            unanswered[key] = kept.pop(key, {}) | dict(ours_now) | {KEY: key}
        if listed != {*unanswered, *kept} or not self.path.exists():
            table = [*unanswered.values(), *kept.values()]
            header = list(dict.fromkeys([*COLUMNS[:-1], *(name for cells in table for name in cells), KEY]))
            write_table(self.path, header, ([cells.get(name) for name in header] for cells in table))
        return [cells["pair"] for cells in unanswered.values()]


def pair_key(pair: Pair) -> str:
    return row_key(short_digest(pair.first), short_digest(pair.second))
