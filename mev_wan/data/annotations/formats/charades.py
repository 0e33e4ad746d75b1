"""Charades-STA: `ID start end##sentence`, one event a line."""

import re
from collections.abc import Iterator
from pathlib import Path

from mev_wan.data.annotations.formats.cells import read_number
from mev_wan.data.annotations.formats.entries import Entry, add_event
from mev_wan.data.annotations.formats.time_units import to_seconds
from mev_wan.data.annotations.takes import Skipped
from mev_wan.files.documents import open_text

SIGNATURE = re.compile(r"^[ \t]*[^\s,;]+[ \t]+[\d.,:-]+[ \t]+[\d.,:-]+[ \t]*##", re.MULTILINE)


def charades_entries(path: Path, time_unit: str | None) -> Iterator[Entry | Skipped]:
    videos: dict[object, Entry] = {}
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            head, marker, caption = line.partition("##")
            if marker and len(words := head.split()) == 3:
                start, end = map(read_number, words[1:])
                add_event(videos, words[0], {"start_time": start, "end_time": end, "caption": caption.strip()}, number)
            elif line.strip():
                yield Skipped(f"line {number}", "is not of the form `ID start end##sentence`")
    to_seconds(list(videos.values()), time_unit)
    yield from videos.values()
