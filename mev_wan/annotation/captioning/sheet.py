"""The review sheet: a row for each of the model's labels, the doubtful camera labels first."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from mev_wan.annotation.answer_sheets import KEY, row_key, short_digest
from mev_wan.annotation.captioning.camera import Check, check_label, describe_moves
from mev_wan.annotation.captioning.flow import Moves
from mev_wan.annotation.captioning.labels import Label, cell_text, event_labels, video_labels
from mev_wan.data import Take
from mev_wan.data.labels import CAMERA
from mev_wan.data.spreadsheet import write_table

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
        rows += [SheetRow(take.id, label) for label in video_labels(take)]
        for labels, moves in zip(event_labels(take), flows.get(take.id, ()), strict=False):
            rows += [_checked(take.id, label, moves) for label in labels]
    return sorted((row for row in rows if row.label.is_open), key=_urgency)


def write_sheet(path: Path, rows: Sequence[SheetRow]) -> None:
    def cells(take: str, label: Label, check: Check | None, moves: Moves | None) -> tuple[object, ...]:
        text = cell_text(label.field, label.value)
        key = row_key(place_digest(take, label), short_digest(text))
        return take, *(label.span or (None, None)), label.field, text, None, check, describe_moves(moves), key

    write_table(path, HEADER, (cells(*row) for row in rows))


def place_digest(take: str, label: Label) -> str:
    return short_digest(take, label.place)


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
