"""A row for each event: MEV's CSV and Parquet, a plain spreadsheet, or LosslessCut's CSV."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from statistics import median
from typing import Any

from mev_wan.data.formats.cells import UNIT_HELP, Cells
from mev_wan.data.formats.columns import EXTRA, UUID, Column, lacking
from mev_wan.data.formats.entries import Entry, EntryCollector, Fields
from mev_wan.data.formats.sheets import Sheet, open_sheet
from mev_wan.data.labels import SCORES
from mev_wan.data.takes import Skipped
from mev_wan.errors import InputError

LEAST_FRAMES = 12  # half a second of film: whole numbers that step by less are not frames
SUMMARIES = ("total", "totals", "sum", "average", "mean")  # with no caption, such a row is no video

Table = dict[Column, Sequence[Any]]


def table_entries(path: Path, time_unit: str | None, uncaptioned: bool = False) -> Iterator[Entry | Skipped]:
    """A table with no column for the video describes the one that the file is named after."""
    with open_sheet(path, partial(lacking, uncaptioned=uncaptioned)) as sheet:
        videos = EntryCollector(sheet.line_name)
        columns = [column for column in sheet.columns if column]
        shared = [column for column in columns if column.owner in ("video", "prompt") and column != UUID]
        firsts: dict[object, tuple[Any, ...]] = {}
        for lines, table, skipped in read_columns(sheet, columns, time_unit):
            yield from skipped
            uuids = table.get(UUID) or [path.stem] * len(lines)
            others = zip(*(table[column] for column in shared), strict=True) if shared else [()] * len(lines)
            for line, uuid, event, values in zip(lines, uuids, event_fields(table, len(lines)), others, strict=True):
                uuid = uuid.strip() if isinstance(uuid, str) else uuid
                if uuid is None or uuid == "" or isinstance(uuid, list | dict):
                    if event:
                        yield Skipped(f"{sheet.line_name} {line}", "names no video")
                    continue
                if uncaptioned and not event.get("caption") and str(uuid).lower().rstrip(":") in SUMMARIES:
                    yield Skipped(f"{sheet.line_name} {line}", "sums up the other rows")
                    continue
                entry = videos.add(uuid, event, line)
                if firsts.get(uuid) != values:
                    firsts.setdefault(uuid, values)
                    _describe_video(entry.fields, event, shared, values)
    if UUID not in columns and not time_unit and not any(column.unit for column in columns):
        _refuse_likely_frames(list(videos.entries.values()))
    names = Counter(_findable(uuid, 1) for uuid in videos.entries)
    for entry in videos.entries.values():
        entry.fields.update(_extra(entry.fields))
        shared_name = names[_findable(entry.fields["uuid"], 1)] > 1  # cameras reuse names from card to card
        entry.fields["uuid"] = _findable(entry.fields["uuid"], 2 if shared_name else 1)
        yield entry


def read_columns(
    sheet: Sheet, columns: Sequence[Column], time_unit: str | None = None
) -> Iterator[tuple[Sequence[int], Table, Sequence[Skipped]]]:
    cells = Cells(sheet.delimiter, time_unit)
    for batch in sheet.batches([sheet.columns.index(column) for column in columns]):
        pairs = zip(columns, batch.cells, strict=True)
        yield batch.lines, {column: cells.read(column, raw, batch.lines) for column, raw in pairs}, batch.skipped
    cells.check_notation()


def event_fields(table: Table, count: int) -> list[Fields]:
    """Each row's event, as MEV's JSON has it."""
    events = {column.key: values for column, values in table.items() if column.owner == "event"}
    if scores := {column.key: values for column, values in table.items() if column.owner == "scores"}:
        nested = scores.pop("scores", [None] * count)  # Parquet can hold MEV's mapping itself
        events[SCORES] = [flat or whole for flat, whole in zip(_rows(scores, count), nested, strict=True)]
    rows = _rows(events, count)
    if EXTRA in events:
        for row in rows:
            row.update(_extra(row))
    return rows


def _rows(columns: dict[str, Sequence[Any]], count: int) -> list[Fields]:
    if not columns:
        return [{} for _ in range(count)]
    keys = tuple(columns)
    rows = [dict(zip(keys, values, strict=False)) for values in zip(*columns.values(), strict=True)]
    for key, values in columns.items():
        if None in values:
            for row in rows:
                if row[key] is None:
                    del row[key]
    return rows


def _describe_video(video: Fields, event: Fields, columns: Sequence[Column], values: Sequence[Any]) -> None:
    """A video's value is the first that its rows give. A row that differs keeps its own, on its event."""
    for column, value in zip(columns, values, strict=True):
        if value is not None:
            owner = video.setdefault("global_prompt", {}) if column.owner == "prompt" else video
            if owner.setdefault(column.key, value) != value:
                event[f"{column.owner}_{column.key}"] = value


def _extra(fields: Fields) -> Fields:
    """Take out the values that had no column. A mapping among them completes the one that the columns made."""
    if not isinstance(fields.get(EXTRA), dict):
        return {}
    return {
        key: fields[key] | value if isinstance(value, dict) and isinstance(fields.get(key), dict) else value
        for key, value in fields.pop(EXTRA).items()
    }


def _findable(uuid: object, parts: int) -> object:
    """A path on the author's computer means nothing here, but its last parts do."""
    if not isinstance(uuid, str) or not ("\\" in uuid or uuid.startswith("/") or uuid[1:3] == ":/"):
        return uuid
    path = PureWindowsPath(uuid)
    return "/".join(path.parts[1:][-parts:]) if path.root else path.as_posix()


def _refuse_likely_frames(entries: list[Entry]) -> None:
    """LosslessCut writes frame numbers under the same header as seconds."""
    events = [event for entry in entries for event in entry.events if isinstance(event, dict)]
    spans = [(event.get("start_time"), event.get("end_time")) for event in events]
    numbers = [(start, end) for start, end in spans if isinstance(start, float) and isinstance(end, float)]
    whole = all(start.is_integer() and end.is_integer() for start, end in numbers)
    if numbers and whole and median(end - start for start, end in numbers) >= LEAST_FRAMES:
        start, end = numbers[0]
        raise InputError(f"whole numbers such as {start:g} to {end:g} could be seconds or frames; {UNIT_HELP}")
