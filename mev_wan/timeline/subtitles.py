"""Events as subtitles, a cue for each: reading SubRip and WebVTT, and writing WebVTT and an mp4's text track."""

import html
import io
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from zlib import crc32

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


MAX_SAMPLE_BYTES = 2**16 - 1  # a sample states its length in two bytes


def webvtt(events: Sequence[Event]) -> str:
    """A cue for each event. Escaping leaves no markup, and no `-->`, in a caption."""
    cues = [
        f"\n{number}\n{_stamp(start)} --> {_stamp(end)}\n{html.escape(text, quote=False)}\n"
        for number, (start, end, text) in enumerate(map(_cue, events), 1)
    ]
    return _with_header("".join(cues))


def is_as_written(text: str) -> bool:
    """Whether `webvtt` gave this text, and no one has edited it since."""
    return text == _with_header(text.partition("\n")[2])


def timed_text(events: Sequence[Event]) -> Iterator[tuple[int, int, bytes]]:
    """The start and end in milliseconds, and the sample. Samples cannot overlap, so each lists all that is playing."""
    cues = [_cue(event) for event in events]
    for left, right in pairwise(sorted({edge for cue in cues for edge in cue[:2]})):
        if playing := [text for start, end, text in cues if start <= left < end]:
            data = "\n".join(playing).encode()[:MAX_SAMPLE_BYTES].decode(errors="ignore").encode()
            yield left, right, len(data).to_bytes(2, "big") + data


def _with_header(cues: str) -> str:
    return f"WEBVTT - events, written by mev-wan ({crc32(cues.encode()):08x})\n{cues}"


def _cue(event: Event) -> tuple[int, int, str]:
    """On one line, since an empty line would end the cue."""
    start = round(1000 * event.start)
    return start, max(start + 1, round(1000 * event.end)), " ".join(event.caption.split())


def _stamp(milliseconds: int) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{rest / 1000:06.3f}"
