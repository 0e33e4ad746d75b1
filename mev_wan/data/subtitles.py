"""Events as subtitles: a WebVTT file for browsers, and the samples of an mp4's own text track."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from zlib import crc32

from mev_wan.timeline import Event

MAX_SAMPLE_BYTES = 2**16 - 1  # a sample states its length in two bytes


def webvtt(events: Sequence[Event]) -> str:
    """A cue for each event. Escaping leaves no markup, and no `-->`, in a caption."""
    cues = [
        f"\n{number}\n{_stamp(start)} --> {_stamp(end)}\n{escape(text, quote=False)}\n"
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
