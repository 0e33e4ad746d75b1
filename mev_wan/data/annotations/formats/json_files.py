"""JSON annotations, told apart by their keys: see `_LAYOUTS`. Any other list of objects is a table's rows."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from mev_wan.data.annotations.formats.cells import read_number
from mev_wan.data.annotations.formats.columns import CAPTION, DURATION, END, START, UUID, Column, lacking, read_header
from mev_wan.data.annotations.formats.entries import Entry, Fields, build_takes, id_field
from mev_wan.data.annotations.formats.sheets import sheet_of
from mev_wan.data.annotations.formats.tables import sheet_entries
from mev_wan.data.annotations.formats.time_units import TIMING_KEYS, to_seconds, units_of
from mev_wan.data.annotations.labels import snake_case
from mev_wan.data.annotations.takes import PROMPT_KEYS, SOURCE_VIDEO, Skipped, Take
from mev_wan.data.names import is_video_file
from mev_wan.errors import InputError, located
from mev_wan.files.documents import JSON_LINES, RepeatedKey, open_text, parse_json
from mev_wan.timeline import Event
from mev_wan.timeline.fields import as_mapping, list_field, seconds_field, text_field

STORYBENCH_FPS = 8
WRAPPERS = {"videos": list, "database": dict}  # MEV's, and that of YouCook2's original files
RECORD_IDS = "event_ids"  # only a MEV-Eval record's entry has this key
NEIGHBOURS = ("annotations.json", "mev.json")  # which may time the records beside them
PROJECT_KEY = "cutsegments"  # marks a LosslessCut project
MAX_PROJECT_BYTES = 1 << 18  # the JSON5 parser is pure Python

Events = list[Fields | InputError]


def json_entries(path: Path, time_unit: str | None = None, uncaptioned: bool = False) -> Iterator[Entry | Skipped]:
    items: list[tuple[str | int | None, Any]] = []  # each with its key, or its line's number
    notes, begun = {}, False  # top-level values, such as a frame rate; whether a video's entry has been seen
    for key, item in _top_level_items(path):
        if isinstance(key, str) and not isinstance(item, dict) and (not begun or key.strip().lower() in _NOTES):
            notes[key.strip().lower()] = item
        else:
            items.append((key, item))
            begun = begun or (isinstance(item, dict) and bool(_layout({name.strip().lower() for name in item})))
    timing = {key: notes[key] for key in TIMING_KEYS if key in notes}
    if not begun and _layout(notes):  # the file is one video's entry
        items, begun = [(None, notes | {str(key): item for key, item in items})], True
    if not begun:
        yield from _row_entries(items, timing, path, time_unit, uncaptioned)
        return
    results: list[Entry | Skipped] = []
    for number, (key, item) in enumerate(items, 1):
        place, name = (f"line {key}", None) if isinstance(key, int) else (f"video {number}", key)
        try:
            fields = _mapping(item)
            if (layout := _layout(fields)) is None:
                raise InputError("has no events")
            if "uuid" not in fields and (name := name or fields.get(_respelling(tuple(fields))[1])) is not None:
                fields["uuid"] = name
            if isinstance(fields.get("prompt"), str):
                fields.setdefault("global_prompt", fields["prompt"])
            fields = timing | fields if timing else fields
            results.append(Entry(place, fields, _LAYOUTS[layout](fields)))
        except InputError as error:
            name = name or (item.get("uuid") if isinstance(item, dict) else None)
            results.append(Skipped(f"{place} ({name})" if name else place, str(error)))
    to_seconds([entry for entry in results if isinstance(entry, Entry)], time_unit, is_mev="total_videos" in notes)
    yield from results


def _top_level_items(path: Path) -> Iterator[tuple[str | int | None, Any]]:
    """Each value with its key, its line number in JSON Lines, or None in a list. A broken line gives an InputError."""
    with open_text(path, newline=None) as file:
        text = file.read()
    if path.suffix.lower() in JSON_LINES or re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text[: 1 << 20]):
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if line.strip():
                    yield number, parse_json(line, number)
            except InputError as error:
                yield number, InputError(str(error).removeprefix(f"line {number}, "))
        return
    for key, item in _keyed(parse_json(text)):
        is_wrapper = key and isinstance(item, WRAPPERS.get(key.strip().lower(), ()))
        yield from _keyed(item) if is_wrapper else [(key, item)]


def _keyed(values: object) -> Iterable[tuple[str | None, Any]]:
    """A video whose id is repeated comes twice, so that it is reported and not lost."""
    if isinstance(values, dict):
        return values.pairs if isinstance(values, RepeatedKey) else values.items()
    if not isinstance(values, list):
        raise InputError("not annotations in a known format: the JSON is neither an object nor a list")
    return ((None, value) for value in values)


def _row_entries(
    items: list[tuple[Any, Any]], timing: Fields, path: Path, time_unit: str | None, uncaptioned: bool
) -> Iterator[Entry | Skipped]:
    """An object for each event, as in QVHighlights, is a table's row."""

    def lacks(columns: Sequence[Column | None]) -> list[str]:
        if missing := lacking(columns, uncaptioned, path.name):
            keys = f"no entry has any of the keys {', '.join(_LAYOUTS)}, or an event's own {', '.join(missing)}"
            raise InputError(f"not annotations in a known format: {keys}")
        return missing

    line_name, rows, broken = "line" if items and isinstance(items[0][0], int) else "entry", {}, []
    for number, (key, item) in enumerate(items, 1):
        number = key if isinstance(key, int) else number
        try:
            rows[number] = timing | ({"id": key} if isinstance(key, str) else {}) | _mapping(item)
        except InputError as error:
            broken.append(Skipped(f"{line_name} {number}", str(error)))
    if broken and not rows:
        raise InputError(f"not annotations in a known format: {broken[0]}")
    yield from broken
    if rows:
        yield from sheet_entries(sheet_of(rows, lacks, line_name), path, time_unit, uncaptioned)


def _mapping(item: object) -> Fields:
    if isinstance(item, InputError):
        raise item
    return as_mapping(item, "a video's id and events")


def _layout(keys: Collection[str]) -> str | None:
    """The key that tells an entry's layout. None for a table's row, which may have `timestamps` and one caption."""
    layout = next(filter(keys.__contains__, _LAYOUTS), None)
    may_be_row = layout in ("timestamps", "annotation", "lead_time") and "sentences" not in keys
    return None if may_be_row and CAPTION in _respelling(tuple(keys))[0].values() else layout


@lru_cache(maxsize=256)
def _respelling(keys: tuple[str, ...]) -> tuple[dict[str, Column], str]:
    """JSON keys may be spelled like a table's columns. Returns each event key's column, and the key of the id."""
    columns = dict(zip(keys, read_header(keys), strict=True))
    own = [column[:3] for column in (START, END, DURATION, CAPTION)]
    renamed = {key: column for key, column in columns.items() if column and column[:3] in own}
    return renamed, next((key for key, column in columns.items() if column == UUID), "uuid")


def _respelled(item: object) -> Fields:
    event = as_mapping(item, "caption, start_time and end_time")
    if "start_time" in event and "end_time" in event and "caption" in event:
        return event
    if isinstance(event.get("segment"), list):  # YouCook2's and COIN's
        span = _timed(event.pop("segment"), None)
        event = {key: span[key] for key in (START.key, END.key)} | event
    columns = _respelling(tuple(event))[0]
    renamed = {columns[key].key if key in columns else key: value for key, value in event.items()}
    return renamed | units_of(columns.values())


def _each_event(items: list[Any], respell: Callable[[Any], Fields]) -> Events:
    events: Events = []
    for item in items:
        try:
            events.append(respell(item))
        except InputError as error:
            events.append(error)
    return events


def _listed(key: str, fields: Fields) -> Events:
    return _each_event(_pop_list(fields, key), _respelled)


def _activitynet(fields: Fields) -> Events:
    return _each_event(_pairs(fields, "timestamps", "sentences"), lambda pair: _timed(*pair))


def _label_studio(fields: Fields) -> Events:
    """A task in the full JSON export, or in JSON-MIN. A region's label, or the text typed for it, is its caption."""
    fields |= (data := _mapping(fields.pop("data", {})))
    passes = [one for one in map(_mapping, _popped(fields, "annotations")) if not one.get("was_cancelled")]
    regions: dict[str, Fields] = {}
    for number, result in enumerate(map(_mapping, list_field(passes[0], "result") if passes else [])):
        regions.setdefault(str(result.get("id", number)), {}).update(_mapping(result.get("value", {})))
    values = [*regions.values(), *(item for key in list(fields) for item in _popped(fields, key))]
    address = (
        text_field(fields, "video") or text_field(fields, "video_url") or next(filter(is_video_file, data.values()), "")
    )
    name = unquote(address.partition("?d=")[2] or address.partition("?")[0])
    fields["uuid"] = re.sub(r"^.*upload/\d+/[0-9a-f]{8}-|^(/|\w+://).*/", "", name)  # an upload gets a random prefix
    timed = [value for value in values if isinstance(value, dict) and value.keys() & {"ranges", "start"}]
    return _each_event(timed, _region) + [InputError("only the task's first annotation is read")] * len(passes[1:])


def _region(value: Fields) -> Fields:
    texts: Any = next((value[key] for key in ("text", "timelinelabels", "labels") if value.get(key)), [])
    caption = ", ".join(map(str, texts)) if isinstance(texts, list) else texts
    if "ranges" not in value:
        return _timed([value["start"], value.get("end")], caption) | {"time_unit": "s"}
    ranges = [_mapping(one) for one in list_field(value, "ranges")]
    if len(ranges) != 1 or (first := seconds_field(ranges[0], "start")) is None:
        raise InputError("a region must have one range, with a start and an end")
    return _timed([first - 1, ranges[0].get("end")], caption) | {"time_unit": "frames"}  # from 1, and inclusive


def _popped(fields: Fields, key: str) -> list[Any]:
    return fields.pop(key) if isinstance(fields.get(key), list) else []


def _storybench(fields: Fields) -> Events:
    pairs = _pairs(fields, "exact_frames_per_prompt", "texts")
    edges = [0.0]
    for given, _ in pairs:
        count = read_number(str(given).strip())
        if not isinstance(count, float) or count < 0:
            raise InputError(f"the frame count of event {len(edges)} is not a number, so later events have no start")
        edges.append(edges[-1] + count / STORYBENCH_FPS)
    fields["uuid"] = id_field(fields, "comment")
    if fields["uuid"] is None:
        raise InputError("has no comment, which is its id")
    fields["global_prompt"] = {PROMPT_KEYS["short"]: text_field(fields, "background")}
    if source := text_field(fields, "npz_video"):
        fields[SOURCE_VIDEO] = source
    in_seconds = units_of([START._replace(unit="s"), END._replace(unit="s")])
    return [_timed(edges[index : index + 2], text) | in_seconds for index, (_, text) in enumerate(pairs)]


def _eval_record(fields: Fields) -> Events:
    """A record holds no times: `timed_records` looks for them."""
    source = id_field(fields, "uuid")
    ids = fields.setdefault(RECORD_IDS, list(range(1, len(list_field(fields, "event_captions")) + 1)))
    pairs = _pairs(fields, RECORD_IDS, "event_captions")
    length = snake_case(normalize("NFKC", text_field(fields, "global_caption_type")))
    key = PROMPT_KEYS.get(length, PROMPT_KEYS["short"])
    fields |= {"uuid": id_field(fields, "id") or source, SOURCE_VIDEO: source, RECORD_IDS: ids}
    fields["global_prompt"] = {key: text_field(fields, "global_caption")}
    return [{"event_id": event_id, "caption": caption} for event_id, caption in pairs]


def _timed(span: object, caption: object) -> Fields:
    if not isinstance(span, list) or len(span) != 2:
        raise InputError("its span must be a list of a start and an end")
    return {"start_time": span[0], "end_time": span[1], "caption": caption}


def _pairs(fields: Fields, first: str, second: str) -> list[tuple[Any, Any]]:
    left, right = _pop_list(fields, first), _pop_list(fields, second)
    if len(left) != len(right):
        raise InputError(f"has {len(left)} {first} but {len(right)} {second}, so they cannot be matched")
    return list(zip(left, right, strict=True))


def _pop_list(fields: Fields, key: str) -> list[Any]:
    items = list_field(fields, key)
    del fields[key]
    return items


_NOTES = ("total_videos", "version", *TIMING_KEYS)
_LAYOUTS: dict[str, Callable[[Fields], Events]] = {
    "events": partial(_listed, "events"),  # MEV
    "timestamps": _activitynet,
    "annotations": lambda fields: _label_studio(fields) if "data" in fields else _listed("annotations", fields),
    "annotation": partial(_listed, "annotation"),  # COIN; YouCook2 has the plural
    "lead_time": _label_studio,
    "texts": _storybench,
    "event_captions": _eval_record,
}


def timed_records(entries: Iterable[Entry | Skipped], path: Path) -> Iterator[Entry | Skipped]:
    """Records get the spans in the annotations beside `path`, or are left out. Other entries pass."""
    annotated = cache(partial(_annotated, path))
    for entry in entries:
        if isinstance(entry, Entry) and RECORD_IDS in entry.fields:
            events = [event for event in entry.events if isinstance(event, dict)]
            for event in () if any("start_time" in event for event in events) else events:
                event_id = str(event.get("event_id")).strip().removesuffix(".0")
                if not (known := annotated().get((str(entry.fields.get(SOURCE_VIDEO)), event_id))):
                    cause = f"a record holds no times, and no {' or '.join(NEIGHBOURS)} beside it has them"
                    entry = Skipped(f"{entry.place} ({entry.fields.get('uuid')})", cause)
                    break
                event["start_time"], event["end_time"] = known.start, known.end
        yield entry


def _annotated(path: Path) -> dict[tuple[str, str | None], Event]:
    source = next((file for name in NEIGHBOURS if (file := path.with_name(name)) != path and file.is_file()), None)
    if source is None:
        return {}
    with located(source):
        return {
            (take.id, record.event_id): event
            for take in build_takes(json_entries(source))
            if isinstance(take, Take)
            for event, record in take.events_with_records
        }


def project_entry(path: Path) -> Entry:
    """A LosslessCut project, which is JSON5 and describes one video."""
    import json5

    with open_text(path, MAX_PROJECT_BYTES) as file:
        text = file.read()
    try:
        document = json5.loads(text, allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON5: {str(error).replace('<string>:', 'line ')}") from None
    project = as_mapping(document, "mediaFileName and cutSegments")
    name = PureWindowsPath(text_field(project, "mediafilename")).name or path.stem.removesuffix("-proj")
    return Entry("the project", {"uuid": name}, _each_event(list_field(project, PROJECT_KEY), _cut_segment))


def _cut_segment(item: object) -> Fields:
    segment = as_mapping(item, "start, end and name")
    if segment.get("end") is None:
        raise InputError("has no end, so it marks a point")
    span = {"start_time": segment.pop("start", 0.0), "end_time": segment.pop("end")}
    return {"caption": segment.pop("name", None)} | segment | span
