"""Reading corrected sheets back, and what they say of the model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mev_wan.annotation.answer_sheets import Row, read_sheet, short_digest, yes_or_no
from mev_wan.annotation.captioning.labels import CONFIRMED, Label, all_labels, cell_text, with_labels
from mev_wan.annotation.captioning.sheet import REVIEWED, VALUE, place_digest
from mev_wan.annotation.marks import PERSON
from mev_wan.data import Take
from mev_wan.errors import InputError


class Review(NamedTuple):
    takes: list[Take]
    reviewed: Counter[str]  # the model's labels that were ticked or changed, by field
    corrected: Counter[str]
    added: int  # labels that the model had not given
    unreviewed: int

    def summary(self) -> dict[str, object]:
        fields = {
            field: {
                "reviewed": count,
                "corrected": self.corrected[field],
                "accuracy": 1 - self.corrected[field] / count,
            }
            for field, count in sorted(self.reviewed.items())
        }
        reviewed, corrected = self.reviewed.total(), self.corrected.total()
        counts = {"reviewed": reviewed, "corrected": corrected, "added": self.added, "unreviewed": self.unreviewed}
        return counts | {"correction_rate": corrected / reviewed if reviewed else None, "fields": fields}


def apply_sheets(takes: Sequence[Take], sheets: Sequence[Path]) -> Review:
    """A row's key holds a digest of the value that it was written with, so a sheet outlives a rerun of the model."""
    rows = [row for sheet in sheets for row in read_sheet(sheet, [VALUE, REVIEWED]).rows]
    places = {place_digest(take.id, label): (take.id, label) for take in takes for label in all_labels(take)}
    verdicts: dict[str, tuple[Row, Label]] = {}
    for row in rows:
        if row.key[0] not in places:
            if row.answer(REVIEWED) or not _may_be_untouched(row):
                raise InputError(
                    f"{row.place}: the annotations have no such video or event, so its times may have changed since; "
                    "give the annotations that the sheet was made for, or delete the row"
                )
        elif label := _verdict(row, places[row.key[0]][1]):
            earlier, other = verdicts.setdefault(row.key[0], (row, label))
            if other.value != label.value:
                raise InputError(f"{row.place}: gives {label.value!r}, but {earlier.place} gives {other.value!r}")

    changes: dict[str, list[Label]] = {}
    reviewed, corrected = Counter[str](), Counter[str]()
    for place, (row, label) in verdicts.items():
        changes.setdefault(places[place][0], []).append(label)
        if row.key[1] != short_digest(""):
            reviewed[label.field] += 1
            corrected[label.field] += label.maker == PERSON
    changed = [with_labels(take, changes[take.id]) if take.id in changes else take for take in takes]
    unreviewed = len({row.key[0] for row in rows}) - len(verdicts)
    return Review(changed, reviewed, corrected, len(verdicts) - reviewed.total(), unreviewed)


def _verdict(row: Row, label: Label) -> Label | None:
    """The label as the person leaves it, or None if they have neither changed it nor ticked it."""
    ticked, text = row.answer(REVIEWED), row.cells[VALUE]
    value = row.answer(VALUE) if label.is_flag else cell_text(label.field, text) or None
    changed = short_digest(cell_text(label.field, value)) != row.key[1]
    if not changed and not ticked:
        return None
    if value is None:
        raise InputError(f"{row.place}: the {VALUE} is empty; write the right {label.field}, or delete the row")
    return label._replace(value=value, maker=PERSON if changed else CONFIRMED)


def _may_be_untouched(row: Row) -> bool:
    text = row.cells[VALUE]
    return row.key[1] in (short_digest(text), short_digest(cell_text("", yes_or_no(text)) or text))
