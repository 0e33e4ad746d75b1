"""A row for each event (MEV's tables, a spreadsheet, LosslessCut's or ELAN's export), or for each whole clip."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from mev_wan.data.annotations.formats.cells import Cells, event_fields, pop_extra, read_cells
from mev_wan.data.annotations.formats.columns import CAPTION, PROMPT, SPANS, UUID, Column, is_elan, lacking, per_second
from mev_wan.data.annotations.formats.entries import Entry, Fields, add_event
from mev_wan.data.annotations.formats.sheets import Sheet, open_sheet
from mev_wan.data.annotations.formats.time_units import TIMING_KEYS, refuse_likely_frames, to_seconds, units_of
from mev_wan.data.annotations.labels import snake_case
from mev_wan.data.annotations.takes import PROMPT_KEYS, Skipped
from mev_wan.data.names import is_video_file
from mev_wan.data.video.catalog import Catalog
from mev_wan.data.video.decoding import video_seconds
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.fields import seconds_field

SAMPLE_ROWS = 250  # enough to tell what a column holds
SUMMARIES = ("total", "totals", "sum", "average", "mean")  # with no caption, such a row is no video

_STARTS = ("start_time", SPANS.key)
_NOT_A_TIER = re.compile(r"(begin_time|end_time|duration)_.*|file(_path)?|tier|participant")


def table_entries(path: Path, time_unit: str | None, uncaptioned: bool = False) -> Iterator[Entry | Skipped]:
    with open_sheet(path, partial(lacking, uncaptioned=uncaptioned, file_name=path.name)) as sheet:
        yield from sheet_entries(sheet, path, time_unit, uncaptioned)


def _corrected_header(sheet: Sheet, path: Path) -> list[Column | None]:
    """Where no name says which column holds the captions or the videos, the first rows' values do."""
    columns, names = list(sheet.columns), [snake_case(name) for name in sheet.names]
    if not any(column and column.key in _STARTS for column in columns):  # a list of whole clips
        columns = [None if column and column.kind == "time" else column for column in columns]
        return [CAPTION if column == PROMPT and CAPTION not in columns else column for column in columns]
    rows = [row[1] for row in islice(sheet.rows(range(len(columns))), SAMPLE_ROWS) if not isinstance(row, Skipped)]
    cells = [[row[index] for row in rows] for index in range(len(columns))]
    if CAPTION not in columns and is_elan(columns):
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
            columns[named] = Column("event", names[named])
        columns[found] = UUID
    return columns


def sheet_entries(sheet: Sheet, path: Path, time_unit: str | None, uncaptioned: bool) -> Iterator[Entry | Skipped]:
    """A table with no column for the video describes the one that the file is named after."""
    sheet = sheet._replace(columns=_corrected_header(sheet, path))
    columns = [column for column in sheet.columns if column]
    shared = [column for column in columns if column.owner in ("video", "prompt") and column != UUID]
    spans, units = any(column[:3] == SPANS[:3] for column in columns), units_of(columns)
    videos: dict[object, Entry] = {}
    faults: dict[object, Skipped] = {}
    for row in read_cells(sheet, columns):
        if isinstance(row, Skipped):
            yield row
            continue
        line, cells = row
        uuid, event = cells.get(UUID, "") if UUID in columns else path.stem, event_fields(cells)
        uuid = uuid.strip().removesuffix(".eaf") if isinstance(uuid, str) else uuid
        if uuid == "" or isinstance(uuid, list | dict):
            if event:
                yield Skipped(f"{sheet.line_name} {line}", "names no video")
        elif uncaptioned and not event.get("caption") and str(uuid).lower().rstrip(":") in SUMMARIES:
            yield Skipped(f"{sheet.line_name} {line}", "sums up the other rows")
        else:
            event.update(units)
            for each in _each_span(event) if spans else (event,):
                entry = add_event(videos, uuid, each, line, sheet.line_name)
            if fault := _describe_video(entry.fields, event, shared, cells):
                faults.setdefault(uuid, Skipped(f"{entry.place} ({uuid})", f"{sheet.line_name} {line} {fault}"))
    entries = list(videos.values())
    for entry in entries:
        entry.fields.update(pop_extra(entry.fields))
    stated = units or any(column.key in TIMING_KEYS for column in columns)
    if sheet.delimiter and UUID not in columns and not time_unit and not stated:
        refuse_likely_frames(entries)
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
                event |= {"start_time": 0.0, "end_time": video_seconds(catalog.find(str(row.fields["uuid"])))}
                rows[index] = row._replace(whole_clip=True)
        except InputError as error:
            rows[index] = Skipped(row.place, str(error))
    if rows and not any(isinstance(row, Entry) for row in rows):
        raise InputError(f"not annotations in a known format: no row has a start, end or clip beside it ({rows[0]})")
    return rows


def _describe_video(video: Fields, event: Fields, columns: Sequence[Column], cells: Cells) -> str | None:
    """Fill in a video's fields from a row. A value that changes is kept on its event; a changed prompt is a fault."""
    for column in columns:
        value = cells.get(column)
        if column.unit and isinstance(value, int | float):
            value = value / count if (count := per_second(column.unit)) else None
        if value is not None:
            owner = video.setdefault("global_prompt", {}) if column.owner == "prompt" else video
            if (first := owner.setdefault(column.key, value)) != value and str(first).split() != str(value).split():
                if column.key in PROMPT_KEYS.values():
                    return f"gives the prompt {str(value)[:40]!r}, but an earlier row gives {str(first)[:40]!r}"
                event[f"{column.owner}_{column.key}"] = value
    return None


def _each_span(row: Fields) -> list[Fields]:
    """An event for each [start, end]. A malformed span gets no start, so it is reported later."""
    spans = row.pop(SPANS.key, None)
    pairs = spans if isinstance(spans, list) and spans and isinstance(spans[0], list) else [spans]
    return [
        row | ({"start_time": p[0], "end_time": p[1]} if isinstance(p, list) and len(p) == 2 else {}) for p in pairs
    ]


def _changes_at_restarts(names: Sequence[Any], starts: Sequence[Any]) -> list[bool]:
    """For each row at which time starts again, whether the name changes there."""
    steps = zip(pairwise(names), pairwise(map(_start, starts)), strict=True)
    return [one != other for (one, other), (earlier, later) in steps if later < earlier or later == earlier == 0]


def _start(time: object) -> float:
    try:
        return seconds_field({"start": str(time).replace(",", ".")}, "start") or 0.0
    except InputError:
        return math.nan


def _shortened_path(uuid: object, parts: int) -> object:
    """The last `parts` of an absolute path, which was only valid on its author's computer."""
    if not isinstance(uuid, str) or not ("\\" in uuid or uuid.startswith("/") or uuid[1:3] == ":/"):
        return uuid
    path = PureWindowsPath(uuid)
    return "/".join(path.parts[1:][-parts:]) if path.root else path.as_posix()
