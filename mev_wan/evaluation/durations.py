"""Annotations as the official evaluator reads them: it needs only each event's `event_id` and `duration`."""

from contextlib import suppress
from pathlib import Path

from mev_wan.data import Skipped, Take, read_annotations
from mev_wan.data.collector import collector_paused
from mev_wan.data.formats.entries import Entry, build_takes
from mev_wan.data.formats.json_layouts import json_entries
from mev_wan.data.mev_metadata import add_metadata
from mev_wan.errors import InputError, located
from mev_wan.timeline.fields import seconds_field

INSTANT = 1e-6  # seconds; stands for a duration of 0, which no Event can have


def read_durations(path: Path, time_unit: str | None = None) -> tuple[list[Take], list[Skipped]]:
    """Takes whose events have the right order and durations, and perhaps no true starts or captions."""
    skipped: list[Skipped] = []
    if path.suffix.lower() != ".json":
        return read_annotations(path, skipped.append, time_unit=time_unit, uncaptioned=True), skipped
    with collector_paused():
        with located(path):
            results = list(build_takes(map(_end_to_end, json_entries(path)), uncaptioned=True))
        takes = [result for result in results if isinstance(result, Take)]
        skipped += [result for result in results if isinstance(result, Skipped)]
        return takes, [*skipped, *add_metadata(takes, path)]


def _end_to_end(entry: Entry | Skipped) -> Entry | Skipped:
    """In order of id, if every event states its duration. Any other entry is read by its starts and ends."""
    if isinstance(entry, Skipped) or any(isinstance(event, InputError) for event in entry.events):
        return entry
    events = [event for event in entry.events if isinstance(event, dict)]
    with suppress(TypeError, ValueError, OverflowError):
        events.sort(key=lambda event: float(event.get("event_id", 0)))
    with suppress(InputError):
        durations = [seconds for event in events if (seconds := seconds_field(event, "duration")) is not None]
        if len(durations) == len(events) and all(seconds >= 0 for seconds in durations):
            entry.fields.pop("duration", None)  # overlapping events outlast their video
            start = 0.0
            for event, seconds in zip(events, durations, strict=True):
                event |= {"start_time": start, "end_time": (start := start + (seconds or INSTANT))}
    return entry
