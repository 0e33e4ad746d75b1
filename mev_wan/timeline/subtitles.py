"""Events as subtitles, a cue for each: reading SubRip and WebVTT, and writing WebVTT and an mp4's text track."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from zlib import crc32

from mev_wan.errors import InputError, located
from mev_wan.timeline.events import Event, Timeline
from mev_wan.timeline.fields import seconds_field

SIGNATURE = re.compile(r"\A\s*(WEBVTT|(\d+\s+)?[\d:.,]+[ \t]*-->)")
MAX_SAMPLE_BYTES = 2**16 - 1  # a sample of an mp4's text track states its length in two bytes

_TIMING = re.compile(r"(-?\d+:[\d:.,]+ *(?:[-–—]+>|→)|[\d.,]+ *-->|[\d:]{5,}[.,]\d{3}\W+\d+:)")  # even if broken
_STAMP = r"(\d+:[\d:]+[.,](?:\d{3}|00?))"
_SPAN = re.compile(rf"{_STAMP}\s*-->\s*{_STAMP}(?:\s|$)")
_NOT_TEXT = re.compile(r"\n\n(?:NOTE|STYLE|REGION)\b(?:\n?.)*")
_SCROLL = 0.011  # seconds: YouTube's rolling captions show each finished line again in a cue of 10 ms
_MARKUP = re.compile(r"</?(?:[bicsuv]|font|lang|rt|ruby)\b[^<>]*>|<\d[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)


def from_subtitles(text: str) -> Timeline:
    cues, events = list(_cues(text)), list[Event]()
    steps = list(zip([[], *(lines for *_, lines in cues)], cues, strict=False))
    rolling = any(end - start < _SCROLL and lines and lines == above[-1:] for above, (_, start, end, lines) in steps)
    for above, (number, start, end, lines) in steps:
        fresh = lines[1:] if rolling and lines[:1] == above[-1:] else lines
        with located(f"line {number}"):
            if fresh or not rolling:
                events.append(Event(" ".join(fresh), start, end))
            elif events and events[-1].end == start:
                events[-1] = replace(events[-1], end=end)
    return Timeline("", events)


def _cues(text: str) -> Iterator[tuple[int, float, float, list[str]]]:
    """Each cue's line number, start, end and lines of text. FFmpeg's parser would drop a broken cue in silence."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    for first, stop in pairwise([*(index for index, line in enumerate(lines) if _TIMING.match(line)), len(lines)]):
        with located(f"line {first + 1}"):
            if not (span := _SPAN.match(lines[first])):
                raise InputError("a cue needs times like 00:00:01.000 --> 00:00:02.500")
            start, end = (round(seconds_field({"time": t.replace(",", ".")}, "time") or 0, 3) for t in span.groups())
        next_is_named = stop < len(lines) and (lines[stop - 1].isdigit() or not lines[stop - 2])
        body = _NOT_TEXT.sub("", "\n".join(lines[first : stop - next_is_named]))
        shown = (" ".join(html.unescape(_MARKUP.sub("", line)).split()) for line in body.split("\n")[1:])
        yield first + 1, start, end, list(filter(None, shown))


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
