"""Timeline files: a prompt and a list of events in YAML or JSON, subtitles, or other tools' prompt files."""

import re
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.errors import InputError, located
from mev_wan.files.documents import JSON_LINES, decode_text, parse_json, parse_yaml, read_bytes
from mev_wan.files.layers import expanded
from mev_wan.timeline import prompt_files, subtitles
from mev_wan.timeline.events import Event, Keyframe, Timeline, listed_references
from mev_wan.timeline.fields import as_mapping, known_fields, list_field, seconds_field, span_end, text_field
from mev_wan.timeline.prompt_files import RELAY_HEADING, RELAY_HELP, split_at_bars

MAX_BYTES = 1 << 20
MAX_LINES_BYTES = 16 << 20
MAX_TIMELINES = 10_000
SIDECAR_KEY = "mev_wan_version"  # marks the record that is written beside a video
FORMATS = "a timeline is one file: YAML or JSON with a list of events, SubRip, WebVTT, or captions between bars (a | b)"

_YAML_KEY = re.compile(
    r"^[ \t{\"'-]*(events|(local_|smart_)?prompts?)[ \t\"']*:|\A[\s\[]*\{[\s\"']*\w+[\"' ]*:(?!:)", re.I | re.MULTILINE
)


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
    """A file's timelines, such as one for each line of a `.jsonl`. `switch_frames` is LongLive's, as in "40, 80"."""
    path = Path(path)
    folder = path.absolute().parent
    with located(path):
        if path.suffix.lower() in JSON_LINES:
            documents = _lines(path)
        elif _is_relay_list(document := _document(path)):
            documents = {f"timeline {number}": item for number, item in enumerate(document, 1)}
        else:
            timeline = parse_timeline(document, switch_frames, folder)
            return [NamedTimeline(path.stem.removesuffix(".mp4"), str(path), timeline)]
        found = []
        for count, (place, document) in enumerate(documents.items(), 1):
            name = path.stem if len(documents) == 1 else f"{path.stem}-{count:04d}"
            with located(place):
                found.append(NamedTimeline(name, f"{path}: {place}", parse_timeline(document, switch_frames, folder)))
        return found


def read_caption_or_timeline(path: Path, seconds: Callable[[], float]) -> Timeline:
    """The text beside a clip. A plain caption is one event. It, or `a | b`, fills the clip's `seconds()`."""
    text = decode_text(read_bytes(path, MAX_BYTES, FORMATS)).strip()
    if path.suffix.lower() != ".txt" or subtitles.SIGNATURE.match(text) or _YAML_KEY.search(text):
        return parse_timeline(_document(path))
    if _is_relay_text(text):
        return parse_timeline(_document(path)).scaled_to(seconds())
    if prompt_files.OPENS_WITH_TIME.match(text) or len(prompt_files.EVENT_MARK.findall(text)) > 1:
        raise InputError(f"its lines look like events, not like one caption; {FORMATS}")
    return Timeline("", [Event(" ".join(text.split()), 0.0, seconds())])


def parse_timeline(document: object, switch_frames: str | None = None, folder: Path = Path()) -> Timeline:
    """What a file in `folder` holds, in any of the layouts. Its keys tell which. No file that it names is opened."""
    fields = as_mapping(document, "prompt, events")
    if SIDECAR_KEY in fields:
        fields = as_mapping(fields.get("timeline"), "prompt, events")
    if fields.keys() >= {"settings", "timeline"}:
        return prompt_files.from_director(fields, folder)
    if "events" not in fields and fields.keys() & {"local_prompts", "smart_prompt", "global_prompt"}:
        return prompt_files.from_prompt_relay(fields)
    if "events" not in fields and "prompts" in fields:
        return prompt_files.from_longlive(fields, switch_frames)
    if "events" not in fields and isinstance(fields.get("prompt"), list | dict):
        return prompt_files.from_tie(fields)
    fields = known_fields(fields, ("prompt", "events", "keyframes", "references"))
    events: list[Event] = []
    for number, entry in enumerate(list_field(fields, "events"), 1):
        with located(f"event {number}"):
            events.append(_event(entry, events[-1].end if events else 0.0, folder))
    keyframes = []
    for number, entry in enumerate([] if fields.get("keyframes") is None else list_field(fields, "keyframes"), 1):
        with located(f"keyframe {number}"):
            own = known_fields(entry, ("time", "image"))
            if (time := seconds_field(own, "time")) is None:
                raise InputError("it has no time")
            keyframes.append(Keyframe(time, _path_field(own, "image", folder)))
    names = listed_references(fields.get("references") or [])
    references = [_path_field({"a reference": name}, "a reference", folder) for name in names]
    return Timeline(text_field(fields, "prompt"), events, keyframes, list(filter(None, references)))


def _lines(path: Path) -> dict[str, Any]:
    text = decode_text(read_bytes(path, MAX_LINES_BYTES))
    lines = {number: line for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not 0 < len(lines) <= MAX_TIMELINES:
        raise InputError(f"a file holds between 1 and {MAX_TIMELINES:,} timelines, not {len(lines):,}")
    if long := next((number for number, line in lines.items() if len(line) > MAX_BYTES), None):
        raise InputError(f"line {long}: it is longer than the limit of {MAX_BYTES >> 20} MiB")
    return {f"line {number}": parse_json(line, number) for number, line in lines.items()}


def _is_relay_list(document: object) -> bool:
    return isinstance(document, list) and any(isinstance(item, dict) and "local_prompts" in item for item in document)


def _document(path: Path) -> Any:
    advice = f"to edit it, give its record, {path.stem}.json" if path.suffix.lower() == ".mp4" else FORMATS
    return parse_document(read_bytes(path, MAX_BYTES, advice), path.suffix.lower())


def parse_document(data: bytes, suffix: str) -> Any:
    if suffix == ".json":
        return parse_json(data)
    if suffix in (".csv", ".tsv"):
        raise InputError(f"is a table; {FORMATS}")
    if suffix not in (".yaml", ".yml"):
        text = re.sub(r"\r\n?", "\n", decode_text(data))
        if suffix in (".srt", ".vtt") or subtitles.SIGNATURE.match(text):
            return subtitles.from_subtitles(text).to_dict()
        if not _YAML_KEY.search(text):
            if not _is_relay_text(text):
                raise InputError(f"not a timeline in a known format; {FORMATS}")
            return {"local_prompts": text}
    return parse_yaml(data, prose=True)


def _is_relay_text(text: str) -> bool:
    """Refuses a table, which also has bars: its lines end in mid-caption and have bars inside."""
    parts, lines = split_at_bars(RELAY_HEADING.sub("|", text)), text.splitlines()
    if any("\n" in part.strip() for part in parts) and any(split_at_bars(line.strip(" \t|"))[1:] for line in lines):
        raise InputError(f"its lines look like a table's rows; {RELAY_HELP}")
    return len(parts) > 1


def _event(entry: object, previous_end: float, folder: Path) -> Event:
    fields = known_fields(entry, ("caption", "start", "end", "duration", "weight", "lora"))
    start, end, duration = (seconds_field(fields, key) for key in ("start", "end", "duration"))
    if start is None:
        if end is not None:
            raise InputError("has an end but no start")
        start = previous_end
    end, lora, weight = span_end(start, end, duration), _path_field(fields, "lora", folder), fields.get("weight", 1.0)
    try:
        weight = float(weight) if isinstance(weight, str) else weight  # YAML's numbers arrive as text
    except ValueError:
        raise InputError(f"weight must be a number, such as 2 or 0.5, not {reprlib.repr(weight)}") from None
    return Event(text_field(fields, "caption"), start, end, weight, lora)


def _path_field(fields: dict[str, Any], key: str, folder: Path) -> str | None:
    """Relative to the timeline's file, with either kind of slash."""
    name = text_field(fields, key).replace("\\", "/")
    if "\0" in name:
        raise InputError(f"{key} is not a file's name")
    return str(folder / expanded(name)) if name else None
