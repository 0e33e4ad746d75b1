"""The timelines that LTX Director, a ComfyUI node, saves. Its times are pixel frames at its own rate."""

from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, located
from mev_wan.timeline.events import Event, Keyframe, Timeline
from mev_wan.timeline.fields import as_mapping, list_field, seconds_field, text_field


def from_director(fields: dict[str, Any], folder: Path) -> Timeline:
    """As Director plays it: only the frames in its range, with a gap extending the segment before it."""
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


def _picture(name: str, folder: Path) -> Path:
    """Director names it within ComfyUI's input folder. It may also lie right beside the timeline."""
    if not name:
        raise InputError("it has no imageFile; add the picture in Director again, and save the timeline")
    return beside if (beside := folder / Path(name).name).is_file() and not (folder / name).is_file() else folder / name
