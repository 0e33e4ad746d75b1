"""Other tools' prompt files as timelines: Prompt Relay's, LongLive's, TIE's and LTX Director's."""

import re
import reprlib
from difflib import get_close_matches
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, located
from mev_wan.timeline.events import MAX_EVENTS, Event, Keyframe, Timeline
from mev_wan.timeline.fields import as_mapping, known_fields, list_field, seconds_field, text_field

FPS, STRIDE = 16, 4  # Prompt Relay and LongLive count Wan's frames: 16 a second, and 4 to a latent one
RELAY_FRAMES = 81  # Wan's default length
LONGLIVE_SEGMENT = 40  # latent frames, as in LongLive's own configuration

RELAY_TIMING = {  # with the values of time_unit that each allows, the default first
    "segment_lengths": ("internal_frame",),
    "frame_intervals": ("internal_frame",),
    "segment_intervals": ("internal_frame", "seconds"),
    "time_intervals": ("seconds",),
}
RELAY_TUNING = ("mode", "epsilon", "sigma", "tail_width", "interval_expansion")  # of its own mask, not of ours
RELAY_KEYS = ("global_prompt", "local_prompts", "smart_prompt", *RELAY_TIMING, "time_unit", "id", "file_name")
RELAY_HELP = "Prompt Relay's text is `a | b` or `a [0-20] | b [20-100]`; for times, write a timeline in YAML"
LONGLIVE_TIMING = ("switch_frame_indices", "num_output_frames")

_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?)"
_SHARE = re.compile(rf"\[ ?{_NUMBER}(?: ?[-–:] ?{_NUMBER})? ?\]")  # [20-100], or a weight such as [80]
RELAY_HEADING = re.compile(rf"^[ \t]*(?:[^\W\d]+ ){{1,5}}{_NUMBER}(?: ?[-–] ?{_NUMBER})? ?:[ \t]*\r?$", re.MULTILINE)
_UNIT = r" ?(?:s|secs?|seconds?|ms|%)\b"
_TIME = rf"\d[\d.:,]{{0,12}}(?:{_UNIT}|%)?"
_RANGE = rf"{_TIME} ?(?:[-–—]+>?|to) ?{_TIME}"
_BRACKETED = rf"[(\[](?:{_RANGE}|\d[\d.:]{{0,12}}{_UNIT})[)\]]"
_ONLY_TIMES = re.compile(rf"[\W_]*(?:(?:{_RANGE}|{_TIME})\W*)?", re.IGNORECASE)
_TIMED = re.compile(rf"\A(?:{_RANGE}|\d+:\d\d|{_TIME} ?:|[\d.]+{_UNIT})|{_BRACKETED}", re.IGNORECASE)
_STAMP = rf"(?<![\w.])(?:(?![2-9]0s|\d{{4}}s)\d[\d.]{{0,8}}{_UNIT}|\d\d?:\d\d[\d:.]{{0,8}})"  # not a decade, as in 90s
_LINE = r"^[ \t(\[{<*•#-]{0,6}"
_LABEL = rf"{_LINE}(?:[^\W\d]+ ){{0,2}}"  # such as "Shot " or "(at "
OPENS_WITH_TIME = re.compile(rf"{_LABEL}(?:[\d.:]+s? ?[-–—] ?)?{_STAMP} ?[:)\]]\s", re.IGNORECASE)
EVENT_MARK = re.compile(  # what sets a list of events apart from prose, if it comes twice
    rf"{_LABEL}(?:{_RANGE}|{_TIME}) ?[:)\]](?!\d)|{_STAMP} ?[:)\]]"
    rf"|{_LINE}(?:{_RANGE}|{_STAMP}|\d+\.\s|[\d.]+[\s,;]+[\d.]+[\s,;]|(?:caption|start) ?:)",
    re.IGNORECASE | re.MULTILINE,
)
_ENCLOSED = re.compile(
    r"""\{[^{}]*\}|\([^()]*\)|\[[^][]*\]|<\|\w*\|>|“[^“”]*”|«[^«»]*»|(?<!\w)("[^"\n]*"|'[^'\n]*'(?!\w))|\|{2,}"""
)


def from_prompt_relay(document: dict[str, Any]) -> Timeline:
    """Lengths in a list are latent frames, as its authors count. As text, they are its ComfyUI node's pixel frames."""
    fields = known_fields(document, RELAY_KEYS + RELAY_TUNING)
    given = [key for key in RELAY_TIMING if fields.get(key) not in (None, "", [])]
    weights: list[float] = []
    if isinstance(text := fields.get("local_prompts") or fields.get("smart_prompt", fields.get("local_prompts")), str):
        parts, weights = _segments(text, timed=bool(given))
        fields = fields | {"local_prompts": parts}
    captions = _captions(fields, "local_prompts")
    if len(ways := given + ["shares in the text"] * (len(set(weights)) > 1)) > 1:
        raise InputError(f"give {ways[0]} or {ways[1]}, not both")
    unit = text_field(fields, "time_unit").lower()
    if unit and unit not in RELAY_TIMING[given[0] if given else "segment_intervals"]:
        raise InputError(f"time_unit cannot be {reprlib.repr(unit)} here; for seconds, give time_intervals")
    if not given:
        shares = list(accumulate(weights or [1.0] * len(captions), initial=0.0))
        spans = list(pairwise(RELAY_FRAMES / FPS * share / shares[-1] for share in shares))
    elif given == ["segment_lengths"]:
        edges = accumulate(_frame_counts(fields, "segment_lengths"), initial=0)
        in_pixels = not isinstance(fields["segment_lengths"], list)
        spans = list(pairwise(edge / FPS if in_pixels else _latent_start(edge) for edge in edges))
    else:
        spans = _intervals(fields, given[0], (unit or RELAY_TIMING[given[0]][0]) == "seconds")
    if len(spans) != len(captions):
        raise InputError(f"{given[0]} has {len(spans)} entries, and local_prompts has {len(captions)}")
    return _timeline(text_field(fields, "global_prompt"), captions, spans)


def from_longlive(fields: dict[str, Any], switch_frames: str | None = None) -> Timeline:
    """LongLive keeps its switches in its configuration, so `switch_frames` stands in where a line has none."""
    for key in fields.keys() - LONGLIVE_TIMING:  # LongLive ignores other keys, but a typo must not lose the timing
        if meant := get_close_matches(key[:64], LONGLIVE_TIMING, cutoff=0.75):
            raise InputError(f"unknown key {reprlib.repr(key)}; did you mean {meant[0]}?")
    captions = _captions(fields, "prompts")
    if fields.get("switch_frame_indices") is None:
        fields = fields | {"switch_frame_indices": switch_frames}
    if (total := fields.get("num_output_frames")) is not None:
        total = _whole(total, "num_output_frames")
    if fields["switch_frame_indices"] is None:
        length = total / len(captions) if total else LONGLIVE_SEGMENT
        edges = [length * n for n in range(len(captions) + 1)]
    else:
        edges = [0, *_frame_counts(fields, "switch_frame_indices")]
        if len(edges) != len(captions):
            need = f"{len(captions)} prompts need {len(captions) - 1} switch_frame_indices"
            raise InputError(f"{need}, not {len(edges) - 1}")
        edges.append(total or (2 * edges[-1] - edges[-2] if len(edges) > 1 else LONGLIVE_SEGMENT))
    if any(later <= earlier for earlier, later in pairwise(edges)):
        raise InputError("switch_frame_indices must rise, and stay below num_output_frames")
    return _timeline("", captions, list(pairwise(map(_latent_start, edges))))


def from_tie(fields: dict[str, Any]) -> Timeline:
    """In seconds. TIE gives the scene as a first caption that lasts throughout, which is our prompt."""
    given = known_fields(fields, ("prompt", "video"))["prompt"]
    if isinstance(given, dict):
        given = known_fields(given, ("global_description", "entities"))
        entities = [as_mapping(entity, "events") for entity in list_field(given, "entities")]
        events = [as_mapping(event, "a description") for entity in entities for event in list_field(entity, "events")]
        spans = [_seconds(event.get("start_time"), event.get("end_time")) for event in events]
        return _timeline(text_field(given, "global_description"), [e.get("description") for e in events], spans)
    if len(given) != 3 or not all(isinstance(part, list) and len(part) == len(given[0]) for part in given):
        raise InputError("prompt must be text, or TIE's three lists of one length: starts, ends and captions")
    spans, captions = list(map(_seconds, *given[:2])), given[2]
    if len(spans) > 1 and spans[0] == (0, max(end for _, end in spans)):
        return _timeline(text_field({"caption": captions[0]}, "caption"), captions[1:], spans[1:])
    return _timeline("", captions, spans)


def from_director(fields: dict[str, Any], folder: Path) -> Timeline:
    """A timeline that LTX Director, a ComfyUI node, has saved. Its times are pixel frames at its own rate.

    It is read as Director plays it: only the frames in its range, with a gap extending the segment before it.
    """
    settings, tracks = as_mapping(fields.get("settings"), "frame_rate"), as_mapping(fields["timeline"], "segments")
    if fields.get("version") != 1 or tracks.get("retakemode"):
        raise InputError("only version 1 of LTX Director's files is read, and not in its retake mode")
    rate, first, count = (seconds_field(settings, key) or 0 for key in ("frame_rate", "start_frame", "duration_frames"))
    if not (rate > 0 and count > 0):
        raise InputError("settings: frame_rate and duration_frames must be above 0")
    prompt, segments, keyframes = text_field(fields, "global_prompt"), [], []
    for number, entry in enumerate(list_field(tracks, "segments"), 1):
        with located(f"segment {number}"):
            segment = as_mapping(entry, "start, length, prompt")
            start, length = (seconds_field(segment, "start") or 0) - first, seconds_field(segment, "length") or 0
            if start >= count or start + length <= 0:
                continue
            if (kind := segment.get("type", "image")) not in ("text", "image"):
                raise InputError(f"only text and image segments are read, and this is a {str(kind)[:20]}")
            segments.append((max(start, 0), number, text_field(segment, "prompt") or prompt))
            if kind == "image":
                frame = min(max(start + length - 1 if segment.get("isendframe") else start, 0), count - 1)
                keyframes.append(Keyframe(frame / rate, _picture(text_field(segment, "imagefile"), folder)))
    segments.sort()
    edges, events = [0, *(start for start, _, _ in segments[1:]), count], []
    for (_, number, caption), start, end in zip(segments, edges, edges[1:], strict=False):
        with located(f"segment {number}"):
            events.append(Event(caption, start / rate, end / rate))
    return Timeline(prompt, events, keyframes)


def split_at_bars(text: str) -> list[str]:
    """A bar in brackets or quotes, as in {red|blue}, is part of its caption. So is a run of bars."""
    masked = text
    for _ in range(4):  # levels of nesting
        masked = _ENCLOSED.sub(lambda found: "_" * len(found[0]), masked)
    bars = [bar.start() for bar in re.finditer(r"\|", masked)]
    return [text[left + 1 : right] for left, right in pairwise([-1, *bars, len(text)])]


def _segments(text: str, timed: bool) -> tuple[list[str], list[float]]:
    """The prompts and their weights, as the ComfyUI node reads them: a range weighs its width, and no tag weighs 1."""
    text = RELAY_HEADING.sub(lambda heading: f"|[{heading[1]}-{heading[2]}]" if heading[2] else "|", text)
    captions, weights = [], []
    for part in filter(str.strip, text.split("|") if timed else split_at_bars(text)):
        first, last = (_SHARE.findall(part) or [("1", "")])[-1]
        weights.append(float(last) - float(first) if last else float(first))
        captions.append(_SHARE.sub("", part).strip())
        if weights[-1] <= 0:
            raise InputError(f"{reprlib.repr(part.strip())} has no share of the video; {RELAY_HELP}")
    with_times = list(filter(_TIMED.search, captions))
    odd = list(filter(_ONLY_TIMES.fullmatch, captions)) or with_times * (2 * len(with_times) > len(captions))
    if odd and not timed:
        raise InputError(f"{reprlib.repr(odd[0])} would be a caption, not a time; {RELAY_HELP}")
    return captions, weights


def _picture(name: str, folder: Path) -> Path:
    """Director names it within ComfyUI's input folder. It may also lie right beside the timeline."""
    if not name:
        raise InputError("it has no imageFile; add the picture in Director again, and save the timeline")
    return beside if (beside := folder / Path(name).name).is_file() and not (folder / name).is_file() else folder / name


def _seconds(start: object, end: object) -> tuple[float, float]:
    first, last = (seconds_field({"a time": edge}, "a time") for edge in (start, end))
    if first is None or last is None:
        raise InputError("a start or an end is missing")
    return first, last


def _latent_start(index: float) -> float:
    """In seconds. Latent frame 0 holds one pixel frame, and each later one four."""
    return max(index, STRIDE * index - (STRIDE - 1)) / FPS


def _captions(fields: dict[str, Any], key: str) -> list[Any]:
    captions = list_field(fields, key)
    if not 0 < len(captions) <= MAX_EVENTS:
        raise InputError(f"{key} must hold between 1 and {MAX_EVENTS:,} prompts, not {len(captions):,}")
    return captions


def _frame_counts(fields: dict[str, Any], key: str) -> list[int]:
    value = fields[key]
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    return [_whole(item, key) for item in (value if isinstance(value, list) else [value])]


def _whole(value: object, key: str, least: int = 1) -> int:
    if isinstance(value, dict | list):
        raise InputError(f"{key} must hold numbers of frames, not lists or mappings")
    if not (digits := re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", str(value))) or int(digits[1]) < least:
        raise InputError(f"{key} must hold whole numbers of frames, from {least} up, not {reprlib.repr(value)}")
    return int(digits[1])


def _intervals(fields: dict[str, Any], key: str, in_seconds: bool) -> list[tuple[float, float]]:
    spans = []
    for pair in list_field(fields, key):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"each entry of {key} must be [start, end]")
        start, end = _seconds(*pair) if in_seconds else (_latent_start(_whole(edge, key, least=0)) for edge in pair)
        spans.append((start, end))
    return spans


def _timeline(prompt: str, captions: list[Any], spans: list[tuple[float, float]]) -> Timeline:
    events = []
    for number, (caption, span) in enumerate(zip(captions, spans, strict=True), 1):
        with located(f"event {number}"):
            events.append(Event(text_field({"caption": caption}, "caption"), *span))
    return Timeline(prompt, events)
