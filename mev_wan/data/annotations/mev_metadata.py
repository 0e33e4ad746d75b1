"""What the MEV release's `metadata/` tables add to its annotations: tar members, labels and content hashes."""

from collections.abc import Mapping
from pathlib import Path

from mev_wan.data.annotations.formats.cells import read_rows
from mev_wan.data.annotations.formats.columns import Column
from mev_wan.data.annotations.formats.entries import Fields, id_field
from mev_wan.data.annotations.labels import CAMERA, SCORES
from mev_wan.data.annotations.takes import RELEASE_HASH, Skipped, Take, skipping
from mev_wan.errors import InputError, located
from mev_wan.timeline.fields import text_field


def read_members(path: Path) -> dict[tuple[str | None, str | None], tuple[str, str]]:
    """Each event's tar member and its shard, by (uuid, event_id), from a CSV or Parquet table."""
    members: dict[tuple[str | None, str | None], tuple[str, str]] = {}
    names = "tar_member", "shard_path"
    with located(path):
        for line, row in read_rows(path, ("uuid", "event_id", "tar_member"), lambda column: column.key in names):
            (uuid, event_id), member = _pop_key(row), (text_field(row, "tar_member"), text_field(row, "shard_path"))
            if member[0] and members.setdefault((uuid, event_id), member) != member:
                raise InputError(f"line {line}: event {event_id} of {uuid} is listed twice")
    return members


def add_metadata(takes: list[Take], path: Path) -> list[Skipped]:
    """Complete `takes`, which were read from `path`. Returns the tables that could not be read.

    The takes are frozen, but no caller has seen them yet, so they are changed in place.
    """
    skipped: list[Skipped] = []
    for name, add in (("events", _add_labels), ("videos", _add_hashes)):
        tables = [
            table
            for root in (path.absolute().parent, path.absolute().parent.parent)
            for suffix in ("parquet", "csv")
            for table in sorted((root / "metadata").glob(f"*{name}.{suffix}"), key=lambda file: len(file.name))
        ]
        if tables and not any(table.samefile(path) for table in tables):
            with skipping(str(tables[0]), skipped):
                add({take.id: take for take in takes}, tables[0])
    return skipped


def _add_labels(takes: Mapping[str | None, Take], path: Path) -> None:
    def is_missing(column: Column) -> bool:
        records = (record.fields for take in takes.values() for record in take.records)
        if column.owner == "scores":
            return any(not isinstance(scores := f.get(SCORES), dict) or scores.get(column.key) is None for f in records)
        is_label = column.kind == "flag" or column.key == CAMERA
        return is_label and any(fields.get(column.key) is None for fields in records)

    listed = {}
    for _, row in read_rows(path, ("uuid", "event_id"), is_missing):
        uuid, event_id = _pop_key(row)
        if take := takes.get(uuid):
            listed[take.id] = take
            for record in take.records:
                if record.event_id == event_id:
                    object.__setattr__(record, "metadata", row)
    if lost := [id for id, take in listed.items() if all(record.metadata is None for record in take.records)]:
        raise InputError(f"no event_id matches in {len(lost):,} takes, such as {lost[0]}, so they lack labels")


def _add_hashes(takes: Mapping[str | None, Take], path: Path) -> None:
    for _, row in read_rows(path, ["uuid"], lambda column: column.key == RELEASE_HASH):
        if take := takes.get(_pop_key(row)[0]):
            object.__setattr__(take, "metadata", row)


def _pop_key(row: Fields) -> tuple[str | None, str | None]:
    key = {name: row.pop(name, None) for name in ("uuid", "event_id")}
    return id_field(key, "uuid"), id_field(key, "event_id")
