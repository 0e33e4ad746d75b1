"""A row for each event (MEV's tables, a spreadsheet, LosslessCut's or ELAN's export), or for each whole clip."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from statistics import median
from typing import Any

from mev_wan.data.annotations.formats.cells import UNIT_HELP, Cells, per_second
from mev_wan.data.annotations.formats.columns import (
    CAPTION,
    ELAN_UNITS,
    END,
    EXTRA,
    PROMPT,
    SPANS,
    START,
    UUID,
    Column,
    column_named,
    lacking,
)
from mev_wan.data.annotations.formats.entries import Entry, Fields, add_event
from mev_wan.data.annotations.formats.sheets import Rows, Sheet, needing, open_sheet
from mev_wan.data.annotations.formats.time_units import RATE_KEYS, UNIT_KEYS, to_seconds, units_of
from mev_wan.data.annotations.labels import SCORE_PREFIX, SCORES, snake_case
from mev_wan.data.annotations.takes import PROMPT_KEYS, Skipped
from mev_wan.data.names import is_video_file
from mev_wan.data.video.catalog import Catalog
from mev_wan.data.video.decoding import video_seconds
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.fields import seconds_field

LEAST_FRAMES = 12  # half a second of film: whole numbers that step by less are not frames
SUMMARIES = ("total", "totals", "sum", "average", "mean")  # with no caption, such a row is no video

_STARTS = (START.key, SPANS.key)
_NOT_A_TIER = re.compile(r"(begin_time|end_time|duration)_.*|file(_path)?|tier|participant")

Table = dict[Column, Sequence[Any]]


def table_entries(path: Path, time_unit: str | None, uncaptioned: bool = False) -> Iterator[Entry | Skipped]:
    opening = partial(open_sheet, path, partial(lacking, uncaptioned=uncaptioned, file_name=path.name))
    with opening() as sheet:
        columns = corrected_header(sheet, path)
    with opening() as sheet:
        yield from sheet_entries(sheet._replace(columns=columns), path, time_unit, uncaptioned)


def corrected_header(sheet: Sheet, path: Path) -> list[Column | None]:
    """Where no name says which column holds the captions or the videos, the first rows' values do."""
    columns, names = list(sheet.columns), [snake_case(name) for name in sheet.names]
    if not any(column and column.key in _STARTS for column in columns):  # a list of whole clips
        columns = [None if column and column.kind == "time" else column for column in columns]
        return [CAPTION if column == PROMPT and CAPTION not in columns else column for column in columns]
    cells = next(sheet.batches(range(len(columns))), Rows([], [()] * len(columns))).cells
    if CAPTION not in columns and any(column and column.unit in ELAN_UNITS for column in columns):
        tiers = [index for index, name in enumerate(names) if any(cells[index]) and not _NOT_A_TIER.fullmatch(name)]
        if tiers[1:]:
            raise InputError(f"has the tiers {', '.join(sheet.names[n] for n in tiers)}; rename one of them to caption")
        columns = [CAPTION if index in tiers else column for index, column in enumerate(columns)]
    named = columns.index(UUID) if UUID in columns else None
    if named is not None and names[named] not in ("id", "clip"):
        return columns
    if named is not None and not all(str(cell).strip().isdigit() for cell in cells[named]):
        return columns
    texts = [index for index, column in enumerate(columns) if column and column.kind == "text"]
    texts = [n for n in texts if names[n] != "original_filename" and not (n and columns[n] == CAPTION)]
    found = next((index for index in texts if 2 * sum(map(is_video_file, cells[index])) > len(cells[index])), None)
    if found is None and named is None and 0 in texts and columns[0] != CAPTION and not is_video_file(path.stem):
        starts = next(cells[index] for index, column in enumerate(columns) if column and column.key in _STARTS)
        changes = _changes_at_restarts(cells[0], starts)
        if names[0] == "name" and any(changes):
            found = 0
        elif changes and all(changes) and any(one == other for one, other in pairwise(cells[0])):
            raise InputError(f"times start again with each {sheet.names[0]!r}; name the videos in a column `video`")
    if found is not None:
        if named is not None:
            columns[named] = column_named(names[named])
        columns[found] = UUID
    return columns


def sheet_entries(sheet: Sheet, path: Path, time_unit: str | None, uncaptioned: bool) -> Iterator[Entry | Skipped]:
    """A table with no column for the video describes the one that the file is named after."""
    videos: dict[object, Entry] = {}
    columns = [column for column in sheet.columns if column]
    shared = [column for column in columns if column.owner in ("video", "prompt") and column != UUID]
    spans = any(column[:3] == SPANS[:3] for column in columns)
    units = units_of(columns)
    firsts: dict[object, tuple[Any, ...]] = {}
    faults: dict[object, Skipped] = {}
    for lines, table, skipped in _read_columns(sheet, columns):
        yield from skipped
        uuids = table.get(UUID) or [path.stem] * len(lines)
        others = zip(*(table[column] for column in shared), strict=True) if shared else [()] * len(lines)
        for line, uuid, event, values in zip(lines, uuids, _event_fields(table, len(lines)), others, strict=True):
            uuid = uuid.strip().removesuffix(".eaf") if isinstance(uuid, str) else uuid
            if uuid is None or uuid == "" or isinstance(uuid, list | dict):
                if event:
                    yield Skipped(f"{sheet.line_name} {line}", "names no video")
                continue
            if uncaptioned and not event.get("caption") and str(uuid).lower().rstrip(":") in SUMMARIES:
                yield Skipped(f"{sheet.line_name} {line}", "sums up the other rows")
                continue
            event.update(units)
            for each in _each_span(event) if spans else (event,):
                entry = add_event(videos, uuid, each, line, sheet.line_name)
            if firsts.get(uuid) != values:
                firsts.setdefault(uuid, values)
                if fault := _describe_video(entry.fields, event, shared, values):
                    faults.setdefault(uuid, Skipped(f"{entry.place} ({uuid})", f"{sheet.line_name} {line} {fault}"))
    entries = list(videos.values())
    for entry in entries:
        entry.fields.update(_extra(entry.fields))
    stated = units or any(column.key in RATE_KEYS + UNIT_KEYS for column in columns)
    if sheet.delimiter and UUID not in columns and not time_unit and not stated:
        _refuse_likely_frames(entries)
    to_seconds(entries, time_unit, is_mev="event_caption" in sheet.names)
    names = Counter(_shortened_path(uuid, 1) for uuid in videos)
    for entry in entries:
        shared_name = names[_shortened_path(entry.fields["uuid"], 1)] > 1  # cameras reuse names from card to card
        entry.fields["uuid"] = _shortened_path(entry.fields["uuid"], 2 if shared_name else 1)
    results = [faults.get(uuid) or entry for uuid, entry in videos.items()]
    yield from results if any(column.key in _STARTS for column in columns) else _whole_clips(results, path.parent)


def _whole_clips(rows: list[Entry | Skipped], folder: Path) -> list[Entry | Skipped]:
    """Each row becomes one event that lasts as long as its clip, which lies in or under `folder`."""
    catalog = Catalog(folder)
    for index, row in enumerate(track(rows, "Reading clips", delay=2)):
        try:
            if isinstance(row, Entry) and isinstance(event := row.events[0], dict):
                if row.events[1:]:
                    raise InputError(f"{row.fields['uuid']} has several rows, but no start or end")
                event |= {START.key: 0.0, END.key: video_seconds(catalog.find(str(row.fields["uuid"])))}
                rows[index] = row._replace(whole_clip=True)
        except InputError as error:
            rows[index] = Skipped(row.place, str(error))
    if rows and not any(isinstance(row, Entry) for row in rows):
        raise InputError(f"not annotations in a known format: no row has a start, end or clip beside it ({rows[0]})")
    return rows


def read_rows(path: Path, needed: Sequence[str], wants: Callable[[Column], bool]) -> Iterator[tuple[int, Fields]]:
    """Each row's line, and its cells in the needed and the wanted columns. No rows, if no column is wanted."""
    with open_sheet(path, needing(*needed)) as sheet:
        wanted = [column for column in sheet.columns if column and wants(column)]
        columns = list(dict.fromkeys([*map(column_named, needed), *wanted]))
        for lines, table, skipped in _read_columns(sheet, columns) if wanted else ():
            if skipped:
                raise InputError(str(skipped[0]))
            cells = {SCORE_PREFIX * (column.owner == "scores") + column.key: table[column] for column in columns}
            yield from zip(lines, _rows(cells, len(lines)), strict=True)


def _read_columns(sheet: Sheet, columns: Sequence[Column]) -> Iterator[tuple[Sequence[int], Table, Sequence[Skipped]]]:
    cells = Cells(sheet.delimiter)
    for batch in sheet.batches([sheet.columns.index(column) for column in columns]):
        pairs = zip(columns, batch.cells, strict=True)
        yield batch.lines, {column: cells.read(column, raw, batch.lines) for column, raw in pairs}, batch.skipped
    cells.check_notation()


def _event_fields(table: Table, count: int) -> list[Fields]:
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
    """Each row's cells by key, without the empty ones."""
    rows: list[Fields] = [{} for _ in range(count)]
    for key, values in columns.items():
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[key] = value
    return rows


def _describe_video(video: Fields, event: Fields, columns: Sequence[Column], values: Sequence[Any]) -> str | None:
    """Fill in a video's fields from a row. A differing later value goes on its event; a differing prompt fails."""
    for column, value in zip(columns, values, strict=True):
        if column.unit and isinstance(value, int | float):
            value = value / count if (count := per_second(column.unit)) else None
        if value is not None:
            owner = video.setdefault("global_prompt", {}) if column.owner == "prompt" else video
            if str(first := owner.setdefault(column.key, value)).split() != str(value).split():
                if column.key in PROMPT_KEYS.values():
                    return f"gives the prompt {str(value)[:40]!r}, but an earlier row gives {str(first)[:40]!r}"
                event[f"{column.owner}_{column.key}"] = value
    return None


def _each_span(row: Fields) -> list[Fields]:
    """An event for each [start, end]. A malformed span gets no start, so it is reported later."""
    spans = row.pop(SPANS.key, None)
    pairs = spans if isinstance(spans, list) and spans and isinstance(spans[0], list) else [spans]
    return [row | ({START.key: p[0], END.key: p[1]} if isinstance(p, list) and len(p) == 2 else {}) for p in pairs]


def _changes_at_restarts(names: Sequence[Any], starts: Sequence[Any]) -> list[bool]:
    """For each row at which time starts again, whether the name changes there."""
    steps = zip(pairwise(names), pairwise(map(_start, starts)), strict=True)
    return [one != other for (one, other), (earlier, later) in steps if later < earlier or later == earlier == 0]


def _start(time: object) -> float:
    try:
        return seconds_field({"start": str(time).replace(",", ".")}, "start") or 0.0
    except InputError:
        return math.nan


def _extra(fields: Fields) -> Fields:
    """Take out the values that had no column. A mapping among them completes the one that the columns made."""
    if not isinstance(fields.get(EXTRA), dict):
        return {}
    return {
        key: fields[key] | value if isinstance(value, dict) and isinstance(fields.get(key), dict) else value
        for key, value in fields.pop(EXTRA).items()
    }


def _shortened_path(uuid: object, parts: int) -> object:
    """The last `parts` of an absolute path, which was only valid on its author's computer."""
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
