"""Timeline files: a prompt and a list of events in YAML or JSON, or the prompt files of other tools."""

import re
from pathlib import Path
from typing import NamedTuple

from mev_wan.errors import InputError
from mev_wan.timeline.documents import decode_text, parse_json, parse_yaml, read_bytes
from mev_wan.timeline.events import Event, Timeline
from mev_wan.timeline.fields import as_mapping, known_fields, list_field, located, seconds_field, span_end, text_field
from mev_wan.timeline.prompt_files import from_longlive, from_prompt_relay

MAX_BYTES = 1 << 20
MAX_LINES_BYTES = 16 << 20
MAX_TIMELINES = 10_000
SIDECAR_KEY = "mev_wan_version"  # marks the record that is written beside a video

_YAML_KEY = re.compile(r"^[ \t{\"']*(events|prompts|local_prompts)[ \t\"']*:|\A\s*\{", re.IGNORECASE | re.MULTILINE)


class NamedTimeline(NamedTuple):
    name: str  # the file's stem, with a number if the file holds several
    place: str  # for messages
    timeline: Timeline


def read_timeline(path: str | Path) -> Timeline:
    """The one timeline in a file. An event with only a duration follows the one above it."""
    first, *others = read_timelines(path)
    if others:
        raise InputError(f"{path}: it holds {1 + len(others):,} timelines; read it with read_timelines")
    return first.timeline


def read_timelines(path: str | Path, switch_frames: str | None = None) -> list[NamedTimeline]:
    """Each line of a `.jsonl` file, or the timeline in any other. `switch_frames` is LongLive's, such as "40, 80"."""
    path = Path(path)
    with located(path):
        if path.suffix.lower() != ".jsonl":
            name = path.stem.removesuffix(".mp4")
            return [NamedTimeline(name, str(path), parse_timeline(_document(path), switch_frames))]
        text = decode_text(read_bytes(path, MAX_LINES_BYTES))
        lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
        if not 0 < len(lines) <= MAX_TIMELINES:
            raise InputError(f"a file holds between 1 and {MAX_TIMELINES:,} timelines, not {len(lines):,}")
        found = []
        for count, (number, line) in enumerate(lines, 1):
            if len(line) > MAX_BYTES:
                raise InputError(f"line {number}: it is longer than the limit of {MAX_BYTES >> 20} MiB")
            document = parse_json(line, number)
            name = path.stem if len(lines) == 1 else f"{path.stem}-{count:04d}"
            with located(f"line {number}"):
                found.append(NamedTimeline(name, f"{path}: line {number}", parse_timeline(document, switch_frames)))
        return found


def parse_timeline(document: object, switch_frames: str | None = None) -> Timeline:
    """What a file holds, in any of the layouts. Its keys tell which."""
    fields = as_mapping(document, "prompt, events")
    if SIDECAR_KEY in fields:
        fields = as_mapping(fields.get("timeline"), "prompt, events")
    if "events" not in fields and fields.keys() & {"local_prompts", "global_prompt"}:
        return from_prompt_relay(fields)
    if "events" not in fields and "prompts" in fields:
        return from_longlive(fields, switch_frames)
    fields = known_fields(fields, ("prompt", "events"))
    events: list[Event] = []
    for number, entry in enumerate(list_field(fields, "events"), 1):
        with located(f"event {number}"):
            events.append(_event(entry, events[-1].end if events else 0.0))
    return Timeline(text_field(fields, "prompt"), events)


def _document(path: Path) -> object:
    data, suffix = read_bytes(path, MAX_BYTES), path.suffix.lower()
    if suffix == ".json":
        return parse_json(data)
    if suffix not in (".yaml", ".yml") and "|" in (text := decode_text(data)) and not _YAML_KEY.search(text):
        return {"local_prompts": text}
    return parse_yaml(data)


def _event(entry: object, previous_end: float) -> Event:
    fields = known_fields(entry, ("caption", "start", "end", "duration"))
    start, end, duration = (seconds_field(fields, key) for key in ("start", "end", "duration"))
    if start is None:
        if end is not None:
            raise InputError("has an end but no start")
        start = previous_end
    return Event(text_field(fields, "caption"), start, span_end(start, end, duration))
