"""The review sheet: writing a row for each of the model's labels, and reading the corrections back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mev_wan.annotation.answer_sheets import KEY, Row, read_sheet, row_key, short_digest, yes_or_no
from mev_wan.annotation.captioning.camera import Check, Moves, check_label, describe_moves
from mev_wan.annotation.captioning.labels import Label, all_labels, cell_text, label_groups, with_labels
from mev_wan.annotation.marks import CONFIRMED, PERSON
from mev_wan.data import Take
from mev_wan.data.annotations.labels import CAMERA
from mev_wan.errors import InputError
from mev_wan.files.spreadsheet import write_table

VALUE, REVIEWED = "value", "reviewed"
HEADER = ("video", "start", "end", "field", VALUE, REVIEWED, "flow_check", "measured", KEY)
MOVING = "has_camera_motion"


class SheetRow(NamedTuple):
    take: str
    label: Label
    check: Check | None = None
    moves: Moves | None = None


def sheet_rows(takes: Sequence[Take], flows: Mapping[str, Sequence[Moves | None]]) -> list[SheetRow]:
    """`flows` has each event's moves, by take. A label that is missing gets a row too, to be filled in."""
    rows = []
    for take in takes:
        for labels, moves in zip(label_groups(take), [None, *flows.get(take.id, ())], strict=False):
            rows += [_checked(take.id, label, moves) for label in labels]
    return sorted((row for row in rows if row.label.is_replaceable), key=_urgency)


def write_sheet(path: Path, rows: Sequence[SheetRow]) -> None:
    def cells(take: str, label: Label, check: Check | None, moves: Moves | None) -> tuple[object, ...]:
        text = cell_text(label.field, label.value)
        key = row_key(short_digest(take, label.place), short_digest(text))
        return take, *(label.span or (None, None)), label.field, text, None, check, describe_moves(moves), key

    write_table(path, HEADER, (cells(*row) for row in rows))


def _checked(take: str, label: Label, moves: Moves | None) -> SheetRow:
    if label.field not in (CAMERA, MOVING):
        return SheetRow(take, label)
    if label.value is None:
        return SheetRow(take, label, None, moves)
    words = str(label.value) if label.field == CAMERA else "moving" if label.value else "static"
    return SheetRow(take, label, check_label(words, moves), moves)


def _urgency(row: SheetRow) -> int:
    checks = get_args(Check)
    if row.label.field == CAMERA and row.check:
        return checks.index(row.check)
    return len(checks) + (row.check != "disagrees" and row.label.value is not None)


def apply_sheets(takes: Sequence[Take], sheets: Sequence[Path]) -> tuple[list[Take], dict[str, Any]]:
    """The corrected takes, and how many of the model's labels were reviewed and corrected, in all and by field.

    A row's key holds a digest of the value that it was written with, so a sheet outlives a rerun of the model.
    """
    rows = [row for sheet in sheets for row in read_sheet(sheet, [VALUE, REVIEWED]).rows]
    places = {short_digest(take.id, label.place): (take.id, label) for take in takes for label in all_labels(take)}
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
    fields = {
        field: {"reviewed": count, "corrected": corrected[field], "accuracy": 1 - corrected[field] / count}
        for field, count in sorted(reviewed.items())
    }
    return [with_labels(take, changes[take.id]) if take.id in changes else take for take in takes], {
        "reviewed": reviewed.total(),
        "corrected": corrected.total(),
        "added": len(verdicts) - reviewed.total(),  # labels that the model had not given
        "unreviewed": len({row.key[0] for row in rows}) - len(verdicts),
        "correction_rate": corrected.total() / reviewed.total() if reviewed else None,
        "fields": fields,
    }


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
