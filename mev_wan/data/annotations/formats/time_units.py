"""Annotations' times in seconds, by the unit that a column, an entry or the user states. Frames need a rate."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

from mev_wan.data.annotations.formats.cells import read_number
from mev_wan.data.annotations.formats.columns import SPANS, Column, is_unit, per_second
from mev_wan.data.annotations.formats.entries import Entry, Fields, stated_length
from mev_wan.errors import InputError

UNIT_HELP = "name the columns like `Start (s)` or `Start (25 fps)`, or give a `time_unit` such as 25fps or s"
COLUMN_UNITS = "column units"  # on an event until it is in seconds: the unit in the name of each of its times
RATE_KEYS = ("fps", "frame_rate", "framerate", "video_fps")
UNIT_KEYS = ("time_unit", "unit", "units")
TIMING_KEYS = RATE_KEYS + UNIT_KEYS
COUNT_KEYS = ("num_frames", "total_frames", "frame_count")

_TIMES = ("start_time", "end_time", "duration")
_HINTS = frozenset((COLUMN_UNITS, *TIMING_KEYS))
_LEAST_FRAMES = 12  # half a second of film: whole numbers that step by less are not frames
_OVERRUN = 1.5  # annotations often end past their video, but not by half of its length


class _UnitError(InputError):
    """Leaves out only its event, unless every event in the file has it."""


def units_of(columns: Iterable[Column | None]) -> Fields:
    """What to add to each event, so that `to_seconds` knows the units that its columns' names state."""
    units = {column.key: column.unit for column in columns if column and column.unit and column.owner == "event"}
    if SPANS.key in units:
        units = dict.fromkeys(_TIMES, units[SPANS.key])
    return {COLUMN_UNITS: units} if units else {}


def to_seconds(entries: Sequence[Entry], given: str | None, is_mev: bool = False) -> None:
    """In place. `given` is the user's unit. MEV's own files are in seconds, unless they show otherwise."""
    hinted = [
        entry
        for entry in entries
        if given or not all(fields.keys().isdisjoint(_HINTS) for fields in (entry.fields, *_events(entry)))
    ]
    given = given or _unit_beside_a_rate(hinted, is_mev)
    for entry in hinted:
        _convert(entry, given)
    events = [event for entry in hinted for event in entry.events]
    if events and all(isinstance(event, _UnitError) for event in events):
        raise InputError(str(events[0]))


def refuse_likely_frames(entries: list[Entry]) -> None:
    """LosslessCut writes frame numbers under the same header as seconds."""
    spans = [(event.get("start_time"), event.get("end_time")) for entry in entries for event in _events(entry)]
    numbers = [(start, end) for start, end in spans if isinstance(start, float) and isinstance(end, float)]
    whole = all(start.is_integer() and end.is_integer() for start, end in numbers)
    if numbers and whole and median(end - start for start, end in numbers) >= _LEAST_FRAMES:
        start, end = numbers[0]
        raise InputError(f"whole numbers such as {start:g} to {end:g} could be seconds or frames; {UNIT_HELP}")


def _convert(entry: Entry, given: str | None) -> None:
    default, length, last = _pop_unit(entry.fields) or given, stated_length(entry.fields), _last_end(entry)
    rate, count = _stated(RATE_KEYS, entry.fields, *_events(entry)), 1.0
    for index, event in enumerate(entry.events):
        if isinstance(event, dict):
            columns, unit = event.pop(COLUMN_UNITS, {}), _pop_unit(event) or default
            try:
                for key in _TIMES:
                    if (time := _number(event.get(key))) is not None:
                        count = _count(columns.get(key) or unit, _stated(RATE_KEYS, event) or rate, given)
                        event[key] = time / count if count != 1 else event[key]
            except _UnitError as error:
                entry.events[index] = error
    if length and count > 1 and last <= _OVERRUN * length:  # so the video's duration is in the events' unit
        entry.fields["duration"] = length / count


def _unit_beside_a_rate(entries: Sequence[Entry], is_mev: bool) -> str | None:
    """Whole numbers beside a frame rate may be frames. The videos' lengths tell, if they are stated."""
    videos = []
    for entry in entries:
        events = [event for event in _events(entry) if not (COLUMN_UNITS in event or _unit(event))]
        if events and not _unit(entry.fields) and (rate := _stated(RATE_KEYS, entry.fields, *events)):
            times = [_number(event[key]) for event in events for key in _TIMES[:2] if event.get(key) is not None]
            if any(time and not time.is_integer() for time in times):
                return None
            length = stated_length(entry.fields) or _stated(COUNT_KEYS, entry.fields, *events) / rate
            videos.append((entry.place, _last_end(entry), rate, length))
    doubts = [video for video in videos if video[1] > (_OVERRUN * video[3] or video[2])]
    if doubts and all(last / rate <= _OVERRUN * length for _, last, rate, length in videos):
        return "frames"
    if doubts and not is_mev:
        place, last, rate, _ = doubts[0]
        raise InputError(f"{place}: {last:g}, beside {rate:g} fps, could be seconds or frames; {UNIT_HELP}")
    return None


def _count(unit: str | None, rate: float, given: str | None) -> float:
    """How many of `unit` make a second."""
    if not unit:
        return 1.0
    if count := per_second(unit):
        return count
    if not is_unit(unit):
        raise _UnitError(f"times are in {unit!r}, which says nothing of seconds; {UNIT_HELP}")
    if count := rate or (per_second(given) if given and "fps" in given.lower() else None):
        return count
    raise _UnitError(f"times are in frames, but no fps gives their rate; {UNIT_HELP}")


def _events(entry: Entry) -> Iterator[Fields]:
    return (event for event in entry.events if isinstance(event, dict))


def _last_end(entry: Entry) -> float:
    spans = ([_number(event.get(key)) or 0.0 for key in _TIMES] for event in _events(entry))
    return max((end or start + duration for start, end, duration in spans), default=0.0)


def _unit(fields: Fields) -> str | None:
    """The key that holds the unit of time. `unit` and `units` count only if their value is such a unit."""
    keys = (key for key in UNIT_KEYS if isinstance(fields.get(key), str))
    return next((key for key in keys if key == "time_unit" or is_unit(fields[key])), None)


def _pop_unit(fields: Fields) -> str | None:
    """The stated unit. Any but seconds is removed, or it would be saved with the converted times and applied again."""
    key = _unit(fields)
    return key and (fields[key] if per_second(fields[key]) == 1 else fields.pop(key))


def _stated(keys: Sequence[str], *owners: Fields) -> float:
    """The first number such as `25`, `29,97`, `25 fps` or `30000/1001` under one of the keys. 0 if there is none."""
    for value in (fields[key] for fields in owners for key in keys if key in fields):
        above, _, below = str(value).lower().removesuffix("fps").partition("/")
        if (number := (_number(above) or 0.0) / (_number(below) or 1.0)) > 0:
            return number
    return 0.0


def _number(value: Any) -> float | None:
    """None for a clock time such as `1:30`, which has its own unit, and for what is no time."""
    value = read_number(value.strip()) if isinstance(value, str) else value
    return float(value) if type(value) in (int, float) and abs(value) < 2**53 else None
