"""What the MEV release's `metadata/` tables add to its annotations: tar members, labels and content hashes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mev_wan.data.annotations.formats.columns import UUID, Column, column_named
from mev_wan.data.annotations.formats.entries import Fields, id_field
from mev_wan.data.annotations.formats.sheets import needing, open_sheet
from mev_wan.data.annotations.formats.tables import event_fields, read_columns
from mev_wan.data.annotations.labels import CAMERA, SCORE_PREFIX, SCORES
from mev_wan.data.annotations.takes import RELEASE_HASH, EventRecord, Skipped, Take
from mev_wan.errors import InputError, located
from mev_wan.timeline.fields import text_field

_EVENT_KEY = ("uuid", "event_id")

Key = tuple[str | None, str | None]


class Member(NamedTuple):
    name: str
    shard: str | None


def read_members(path: Path) -> dict[tuple[str, str], Member]:
    """Each event's tar member, by (uuid, event_id), from a CSV or Parquet table."""
    members: dict[tuple[str, str], Member] = {}
    with located(path):
        for line, (uuid, event_id), row in _rows(path, (*_EVENT_KEY, "tar_member"), lambda c: c.key == "shard_path"):
            member = Member(text_field(row, "tar_member"), text_field(row, "shard_path") or None)
            if member.name and members.setdefault((uuid or "", event_id or ""), member) != member:
                raise InputError(f"line {line}: event {event_id} of {uuid} is listed twice")
    return members


def add_metadata(takes: list[Take], path: Path) -> Iterator[Skipped]:
    """Complete `takes`, which were read from `path`, in place. Yields the tables that could not be read."""
    for name, add in (("events", _add_labels), ("videos", _add_hashes)):
        tables = [
            table
            for root in (path.absolute().parent, path.absolute().parent.parent)
            for suffix in ("parquet", "csv")
            for table in sorted((root / "metadata").glob(f"*{name}.{suffix}"), key=lambda file: len(file.name))
        ]
        if tables and not any(table.samefile(path) for table in tables):
            try:
                add(takes, tables[0])
            except InputError as error:
                yield Skipped(str(tables[0]), str(error))


def _add_labels(takes: list[Take], path: Path) -> None:
    def is_missing(column: Column) -> bool:
        records = (record.fields for take in takes for record in take.records)
        if column.owner == "scores":
            return any(not isinstance(scores := f.get(SCORES), dict) or scores.get(column.key) is None for f in records)
        is_label = column.kind == "flag" or column.key == CAMERA
        return is_label and any(fields.get(column.key) is None for fields in records)

    by_id = {take.id: take for take in takes}
    listed = {}
    for _, (uuid, event_id), row in _rows(path, _EVENT_KEY, is_missing):
        if take := by_id.get(uuid or ""):
            listed[take.id] = take
            for record in take.records:
                if record.event_id == event_id:
                    _attach(record, row)
    if lost := [id for id, take in listed.items() if all(record.metadata is None for record in take.records)]:
        raise InputError(f"no event_id matches in {len(lost):,} takes, such as {lost[0]}, so they lack labels")


def _add_hashes(takes: list[Take], path: Path) -> None:
    by_id = {take.id: take for take in takes}
    for _, (uuid, _), row in _rows(path, ("uuid",), lambda column: column.key == RELEASE_HASH):
        if take := by_id.get(uuid or ""):
            _attach(take, row)


def _attach(owner: Take | EventRecord, row: Fields) -> None:
    """Mutates a frozen object, which is safe because no caller has seen it yet."""
    object.__setattr__(owner, "metadata", row)


def _flat(column: Column) -> Column:
    return Column("event", SCORE_PREFIX + column.key if column.owner == "scores" else column.key)


def _rows(path: Path, needed: Sequence[str], wants: Callable[[Column], bool]) -> Iterator[tuple[int, Key, Fields]]:
    """The needed and the wanted columns of each row; nothing at all if those are only its key."""
    required = list(map(column_named, needed))
    with open_sheet(path, needing(*needed)) as sheet:
        columns = [column for column in sheet.columns if column and (column in required or wants(column))]
        if all(column.key in _EVENT_KEY for column in columns):
            return
        for lines, table, skipped in read_columns(sheet, columns):
            if skipped:
                raise InputError(str(skipped[0]))
            flat = {_flat(column): values for column, values in table.items()}
            for line, row in zip(lines, event_fields(flat, len(lines)), strict=True):
                key = id_field(row, UUID.key), id_field(row, "event_id")
                yield line, key, {name: value for name, value in row.items() if name not in _EVENT_KEY}
