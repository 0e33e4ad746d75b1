"""SubRip and WebVTT subtitles as timelines, with an event for each cue."""

import html
import io
import re

from mev_wan.errors import InputError, located
from mev_wan.timeline.events import Event, Timeline
from mev_wan.timeline.fields import seconds_field

SIGNATURE = re.compile(r"\A\s*(WEBVTT|(\d+\s+)?[\d:.,]+[ \t]*-->)")

_TIMING = re.compile(r"[ \t]*(\d+:[\d:.,]+)[ \t]*(?:[-–—]+>|→)[ \t]*([\d:.,]*)")  # also those that FFmpeg would miss
_MARKUP = re.compile(r"</?(?:[bicsuv]|font|lang|rt|ruby)\b[^<>]*>|<\d[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)


def from_subtitles(text: str) -> Timeline:
    import av

    lines = re.split(r"\r\n?|\n", text)
    timings = [(number, found) for number, line in enumerate(lines, 1) if (found := _TIMING.match(line))]
    data = "\n".join(line.strip() for line in lines).lstrip().encode()
    try:
        with av.open(io.BytesIO(data), "r", format="webvtt" if data.startswith(b"WEBVTT") else "srt") as file:
            cues = sorted((cue.pos, cue.pts or 0, cue.duration or 0, bytes(cue)) for cue in file.demux() if cue.size)
    except av.FFmpegError as error:
        raise InputError(f"not valid subtitles ({error.strerror})") from None
    # FFmpeg passes over a broken cue and mends a reversed one, so each line of times must agree with its cue.
    events = []
    for (number, timing), (_, start, length, words) in zip(timings, [*cues, (0, -1, 0, b"")], strict=False):
        with located(f"line {number}"):
            written = [seconds_field({"a time": stamp.replace(",", ".")}, "a time") or 0.0 for stamp in timing.groups()]
            if [round(time, 3) for time in written] != [start / 1000, (start + length) / 1000]:
                raise InputError("a cue needs times like 00:00:01.000 --> 00:00:02.500, in order, and text below them")
            caption = " ".join(html.unescape(_MARKUP.sub("", words.decode())).split())
            events.append(Event(caption, start / 1000, (start + length) / 1000))
    if len(events) < len(cues):
        raise InputError(f"it has {len(cues)} cues, but only {len(events)} with times from 0 up")
    return Timeline("", events)
