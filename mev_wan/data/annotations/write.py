"""Writing takes in MEV's formats, so that reading them again gives every field back."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mev_wan.data.annotations.formats.columns import EXTRA, Kind, Owner, column_named, name_of
from mev_wan.data.annotations.formats.entries import Fields, id_field
from mev_wan.data.annotations.labels import SCORES
from mev_wan.data.annotations.takes import NEEDS_CAPTION, PROMPT_KEYS, UNCAPTIONED, EventRecord, Take, shortest_caption
from mev_wan.errors import InputError, located, printable
from mev_wan.files.atomic import atomic_path
from mev_wan.files.spreadsheet import as_text
from mev_wan.timeline import Event
from mev_wan.timeline.fields import DURATION_TOLERANCE

_FIRST_COLUMNS = ("uuid", "event_id", "start_time", "end_time", "event_caption")
_TYPES = {"text": (str,), "flag": (bool,), "integer": (int,), "time": (int, float), "number": (int, float)}


def write_annotations(path: str | Path, takes: Iterable[Take]) -> None:
    """MEV's nested JSON or, for a `.csv` or `.parquet` path, its table of events. Written atomically."""
    path = Path(path)
    write = {".csv": _write_csv, ".parquet": _write_parquet}.get(path.suffix.lower(), _write_json)
    with located(path), atomic_path(path) as draft:
        write(draft, [_video(take) for take in takes])


def _video(take: Take) -> Fields:
    """The entry as it was read, except where the take now says otherwise."""
    video = dict(take.fields) if id_field(dict(take.fields), "uuid") == take.id else {**take.fields, "uuid": take.id}
    if shortest_caption(given := video.get("global_prompt")) != take.timeline.prompt:
        others = given if isinstance(given, dict) else {}
        video["global_prompt"] = others | {PROMPT_KEYS["short"]: take.timeline.prompt}
    video["events"] = [_event(event, record) for event, record in take.events_with_records]
    if "total_events" in video:
        video["total_events"] = len(video["events"])
    return video


def _event(event: Event, record: EventRecord) -> Fields:
    fields = dict(record.fields)
    for key, value in (("event_id", record.event_id), ("filename", record.filename)):
        if value is not None:
            fields.setdefault(key, value)
    for key, time in (("start_time", event.start), ("end_time", event.end)):
        if fields.get(key) != time:
            fields[key] = time
            if fields.get("duration") is not None:
                fields["duration"] = event.duration
    if isinstance(stated := fields.get("duration"), int | float) and abs(stated - event.duration) > DURATION_TOLERANCE:
        fields["duration"] = event.duration
    if event.caption == UNCAPTIONED:
        return fields | {"caption": "", NEEDS_CAPTION: True}
    fields.pop(NEEDS_CAPTION, None)
    if str(fields.get("caption", "")).strip() != event.caption:
        fields["caption"] = event.caption
    return fields


def _dumps(value: object) -> str:
    """Half of a surrogate pair, which UTF-8 cannot hold, goes back to being an escape."""
    return printable(json.dumps(value, ensure_ascii=False, default=str))


def _write_json(path: Path, videos: list[Fields]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"total_videos": {len(videos)}, "videos": [')
        file.writelines(f"{',' if index else ''}\n{_dumps(video)}" for index, video in enumerate(videos))
        file.write("\n]}\n")


def _write_csv(path: Path, videos: list[Fields]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str) and len(value) >= csv.field_size_limit():
            raise InputError(f"a cell of {len(value):,} characters is too long for CSV; write JSON or Parquet")
        return as_text(value)

    names, rows = _table(videos)
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel misreads accents
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        file.write(",".join(names) + "\r\n")
        writer.writerows([cell(row.get(name)) for name in names] for row in rows)


def _write_parquet(path: Path, videos: list[Fields]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {"flag": pa.bool_(), "integer": pa.int64(), "time": pa.float64(), "number": pa.float64()}
    names, rows = _table(videos)
    schema = pa.schema([(name, types.get(column_named(name).kind, pa.string())) for name in names])
    pq.write_table(pa.Table.from_pylist(rows, schema), path)


def _table(videos: list[Fields]) -> tuple[Sequence[str], list[Fields]]:
    rows = []
    for video in videos:
        events = video.pop("events")
        shared = _flatten(video, "video", "global_prompt", "prompt") | {"uuid": id_field(video, "uuid")}
        rows += [shared | _flatten(event, "event", SCORES, "scores") for event in events]
    return list(dict.fromkeys([*_FIRST_COLUMNS, *(name for row in rows for name in row)])), rows


def _flatten(fields: Fields, owner: Owner, nested_key: str, nested_owner: Owner) -> Fields:
    row: Fields = {}
    extra = _place(fields, owner, row)
    if isinstance(nested := extra.get(nested_key), dict) and nested:
        extra[nested_key] = _place(nested, nested_owner, row)
        if not extra[nested_key]:
            del extra[nested_key]
    return row | {f"{owner}_{EXTRA}": _dumps(extra)} if extra else row


def _place(fields: Mapping[str, Any], owner: Owner, row: Fields) -> Fields:
    """Put in `row` the values that a column gives back unchanged, and return the rest."""
    rest = {}
    for key, value in fields.items():
        if (column := name_of(owner, key)) and _fits(value, column[1]):
            row[column[0]] = value
        else:
            rest[key] = value
    return rest


def _fits(value: Any, kind: Kind) -> bool:
    if type(value) not in _TYPES[kind]:
        return False
    if kind == "text":
        return bool(value) and printable(value) == value
    return abs(value) < 2**53
