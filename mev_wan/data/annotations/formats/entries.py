"""Videos and events under MEV's names, and the one place where they are checked and become takes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from mev_wan.data.annotations.takes import NEEDS_CAPTION, UNCAPTIONED, EventRecord, Skipped, Take, shortest_caption
from mev_wan.errors import InputError, located, printable
from mev_wan.timeline import Event
from mev_wan.timeline.fields import seconds_field, span_end, text_field

Fields = dict[str, Any]
Uncaptioned = bool | Literal["marked"]  # which events with no caption to keep; see `read_annotations`


class Entry(NamedTuple):
    """A video that has not been checked yet. Keys are in lower case."""

    place: str
    fields: Fields
    events: list[Fields | InputError]  # an error stands for an event that its reader could not make out
    lines: list[int] | None = None  # of the events, in a file with one a line
    line_name: str = "line"
    whole_clip: bool = False  # from a table that lists clips and their captions, with no times


def add_event(entries: dict[object, Entry], uuid: object, event: Fields, line: int, line_name: str = "line") -> Entry:
    """Gathers events that come one a line, in any order, into their videos."""
    if (entry := entries.get(uuid)) is None:
        entry = entries[uuid] = Entry(f"{line_name} {line}", {"uuid": uuid}, [], [], line_name)
    assert entry.lines is not None
    entry.events.append(event)
    entry.lines.append(line)
    return entry


def build_takes(entries: Iterable[Entry | Skipped], uncaptioned: Uncaptioned = False) -> Iterator[Take | Skipped]:
    places: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry, Skipped):
            yield entry
            continue
        place = entry.place
        try:
            if (uuid := id_field(entry.fields, "uuid")) is None:
                raise InputError("has no uuid")
            place = f"{place} ({uuid})"
            if uuid in places:
                raise InputError(f"has the same uuid as {places[uuid]}")
            yield from _take(uuid, entry, place, uncaptioned)
            places[uuid] = entry.place
        except InputError as error:
            yield Skipped(place, str(error))


def id_field(fields: Fields, key: str) -> str | None:
    """Ids are compared as text, so that 3 in the JSON meets "3" in the CSV."""
    value = fields.get(key)
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    text = text_field(fields, key)
    if printable(text) != text:
        raise InputError(f"{key} holds half of a Unicode surrogate pair")
    return text or None


def _take(uuid: str, entry: Entry, place: str, uncaptioned: Uncaptioned) -> Iterator[Take | Skipped]:
    with located("global_prompt"):
        prompt = shortest_caption(entry.fields.get("global_prompt"))
    length = stated_length(entry.fields) or math.inf
    events = []
    for index, fields in enumerate(entry.events):
        try:
            if isinstance(fields, InputError):
                raise fields
            events.append(_event(fields, length, uncaptioned))
        except InputError as error:
            where = f"{entry.line_name} {entry.lines[index]} ({uuid})" if entry.lines else f"{place}, event {index + 1}"
            yield Skipped(where, str(error))
    if not events:
        raise InputError("has no usable event")
    yield Take.from_events(uuid, prompt, events, entry.fields)


def stated_length(fields: Mapping[str, Any]) -> float | None:
    """Exporters write 0, -1 or "unknown" for a length that they do not know."""
    try:
        length = seconds_field(fields, "duration")
    except InputError:
        return None
    return length if length is not None and 0 < length < math.inf else None


def _event(fields: Fields, length: float, uncaptioned: Uncaptioned) -> tuple[Event, EventRecord]:
    if (start := seconds_field(fields, "start_time")) is None:
        raise InputError("has no start_time")
    end = span_end(start, seconds_field(fields, "end_time"), seconds_field(fields, "duration"))
    if length < end < math.inf:
        if length <= start < end:
            raise InputError(f"starts at {start:g} s, but the video ends at {length:g} s")
        end = end if end <= start else length
    if not (caption := text_field(fields, "caption")):
        if uncaptioned is True or (uncaptioned and fields.get(NEEDS_CAPTION)):
            caption = UNCAPTIONED
        elif fields.get(NEEDS_CAPTION):
            raise InputError("has no caption yet; run `mev-wan dataset caption` first, or write one")
    event = Event(caption, start, end)
    return event, EventRecord(id_field(fields, "event_id"), text_field(fields, "filename") or None, fields)
