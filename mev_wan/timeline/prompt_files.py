"""Prompt Relay's and LongLive's prompts as timelines. Both count Wan's frames, at 16 a second and 4 to a latent one."""

import re
import reprlib
from difflib import get_close_matches
from itertools import accumulate, pairwise
from typing import Any

from mev_wan.errors import InputError
from mev_wan.timeline.events import MAX_EVENTS, Event, Timeline
from mev_wan.timeline.fields import known_fields, list_field, located, seconds_field, text_field

FPS, STRIDE = 16, 4
RELAY_FRAMES = 81  # Wan's default length
LONGLIVE_SEGMENT = 40  # latent frames, as in LongLive's own configuration

RELAY_TIMING = ("segment_lengths", "frame_intervals", "segment_intervals")
RELAY_TUNING = ("mode", "epsilon", "tail_width")  # of its own mask, which ReRoPE's window replaces
LONGLIVE_TIMING = ("switch_frame_indices", "num_output_frames")


def from_prompt_relay(document: dict[str, Any]) -> Timeline:
    """Lengths in a list are latent frames, as its authors count. As text, they are its ComfyUI node's pixel frames."""
    fields = known_fields(document, ("global_prompt", "local_prompts", *RELAY_TIMING, "time_unit", *RELAY_TUNING))
    if isinstance(text := fields.get("local_prompts"), str):
        fields = fields | {"local_prompts": [part for part in text.split("|") if part.strip()]}
    captions = _captions(fields, "local_prompts")
    given = [key for key in RELAY_TIMING if fields.get(key) not in (None, "", [])]
    if len(given) > 1:
        raise InputError(f"give {given[0]} or {given[1]}, not both")
    if not given:
        spans = list(pairwise(RELAY_FRAMES / FPS * n / len(captions) for n in range(len(captions) + 1)))
    elif given == ["segment_lengths"]:
        edges = accumulate(_frame_counts(fields, "segment_lengths"), initial=0)
        in_pixels = not isinstance(fields["segment_lengths"], list)
        spans = list(pairwise(edge / FPS if in_pixels else _latent_start(edge) for edge in edges))
    else:
        spans = _intervals(fields, given[0])
    if len(spans) != len(captions):
        raise InputError(f"{given[0]} has {len(spans)} entries, and local_prompts has {len(captions)}")
    return _timeline(text_field(fields, "global_prompt"), captions, spans)


def from_longlive(fields: dict[str, Any], switch_frames: str | None = None) -> Timeline:
    """LongLive keeps its switches in its configuration, so `switch_frames` stands in where a line has none."""
    for key in fields.keys() - LONGLIVE_TIMING:  # LongLive ignores other keys, but a slip must not lose the timing
        if meant := get_close_matches(key[:64], LONGLIVE_TIMING, cutoff=0.75):
            raise InputError(f"unknown key {reprlib.repr(key)}; did you mean {meant[0]}?")
    captions = _captions(fields, "prompts")
    if fields.get("switch_frame_indices") is None:
        fields = fields | {"switch_frame_indices": switch_frames}
    total = (
        None if fields.get("num_output_frames") is None else _whole(fields["num_output_frames"], "num_output_frames")
    )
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


def _intervals(fields: dict[str, Any], key: str) -> list[tuple[float, float]]:
    if key == "segment_intervals" and text_field(fields, "time_unit").lower() != "seconds":
        raise InputError('segment_intervals needs "time_unit": "seconds"; for latent frames, use frame_intervals')
    spans = []
    for pair in list_field(fields, key):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"each entry of {key} must be [start, end]")
        if key == "frame_intervals":
            start, end = (_latent_start(_whole(edge, key, least=0)) for edge in pair)
        else:
            start, end = (seconds_field({key: edge}, key) or 0.0 for edge in pair)
        spans.append((start, end))
    return spans


def _timeline(prompt: str, captions: list[Any], spans: list[tuple[float, float]]) -> Timeline:
    events = []
    for number, (caption, span) in enumerate(zip(captions, spans, strict=True), 1):
        with located(f"event {number}"):
            events.append(Event(text_field({"caption": caption}, "caption"), *span))
    return Timeline(prompt, events)
