"""Times for MEV-Eval's prompt records, which hold none of their own."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from mev_wan.data.formats.entries import Entry, Fields, build_takes, id_field
from mev_wan.data.formats.json_layouts import RECORD_IDS, json_entries
from mev_wan.data.splits import SOURCE_VIDEO
from mev_wan.data.takes import Skipped, Take
from mev_wan.errors import InputError, located
from mev_wan.timeline import Event

NEIGHBOURS = ("annotations.json", "mev.json")


def timed_records(entries: Iterable[Entry | Skipped], path: Path) -> Iterator[Entry | Skipped]:
    """Records get the spans in the annotations beside `path`, or are left out. Other entries pass."""
    annotated = None
    for entry in entries:
        if isinstance(entry, Entry) and RECORD_IDS in entry.fields:
            events = [event for event in entry.events if isinstance(event, dict)]
            if not any("start_time" in event for event in events):
                annotated = _annotated(path) if annotated is None else annotated
                for event in events:
                    if not (known := annotated.get((entry.fields.get(SOURCE_VIDEO), _event_id(event)))):
                        cause = f"a record holds no times, and no {' or '.join(NEIGHBOURS)} beside it has them"
                        entry = Skipped(f"{entry.place} ({entry.fields['uuid']})", cause)
                        break
                    event["start_time"], event["end_time"] = known.start, known.end
        yield entry


def _annotated(path: Path) -> dict[tuple[object, str | None], Event]:
    source = next((file for name in NEIGHBOURS if (file := path.with_name(name)) != path and file.is_file()), None)
    if source is None:
        return {}
    with located(source):
        return {
            (take.id, record.event_id): event
            for take in build_takes(json_entries(source))
            if isinstance(take, Take)
            for event, record in zip(take.timeline.events, take.records, strict=True)
        }


def _event_id(event: Fields) -> str | None:
    try:
        return id_field(event, "event_id")
    except InputError:  # listed when the take is built
        return None
