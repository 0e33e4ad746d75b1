"""What a table's column holds and in which unit, by its name: MEV's own, or one that a person would type."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from mev_wan.data.annotations.labels import FLAG_PREFIXES, SCORE_PREFIX, snake_case
from mev_wan.data.annotations.takes import RELEASE_HASH, SOURCE_VIDEO

Owner = Literal["video", "prompt", "event", "scores"]
Kind = Literal["text", "time", "number", "integer", "flag", "json"]

EXTRA = "extra_json"  # a mapping of the values that have no column of their own


class Column(NamedTuple):
    owner: Owner
    key: str  # in its owner, in MEV's JSON
    kind: Kind = "text"
    unit: str = ""  # as the header states it


UUID = Column("video", "uuid")
CAPTION = Column("event", "caption")
START, END, DURATION = (Column("event", key, "time") for key in ("start_time", "end_time", "duration"))
SPANS = Column("event", "spans", "json")  # [start, end], or a list of such pairs
VIDEO_DURATION = Column("video", "duration", "time")
PROMPT = Column("prompt", "short_caption")
ELAN_UNITS = ("msec", "ss.msec", "hh:mm:ss.ms")  # as in `Begin Time - ss.msec`

_MEV = {
    "uuid": UUID,
    "event_id": Column("event", "event_id", "integer"),
    "original_filename": Column("event", "filename"),
    "event_caption": CAPTION,
    "start_time": START,
    "end_time": END,
    "duration": DURATION,
    "subject_profile": Column("prompt", "subject_profile"),
    "background": Column("prompt", "background"),
    "total_events": Column("video", "total_events", "integer"),
    "video_duration": VIDEO_DURATION,
    RELEASE_HASH: Column("video", RELEASE_HASH),
    SOURCE_VIDEO: Column("video", SOURCE_VIDEO),
    f"event_{EXTRA}": Column("event", EXTRA, "json"),
    f"video_{EXTRA}": Column("video", EXTRA, "json"),
}

# Accepted names, without separators, in order of preference. If a table has two, the second is an ordinary column.
_SPELLINGS = {
    UUID: "uuid video videoid videoname videofile videofilename videopath mediafilename file filename filepath path "
    "mediapath vid vidname youtubeid videouid movie clip clipname source id",
    START: "starttime start starttimestamp timestart begin begintime starts from in",
    END: "endtime end endtimestamp timeend stop stoptime stoptimestamp finish ends to out",
    DURATION: "duration",
    VIDEO_DURATION: "videoduration videolength",
    CAPTION: "eventcaption caption captions sentence description text narration query desc label action event name",
    PROMPT: "globalshortcaption globalprompt globalcaption prompt",
}
_SPANS_SPELLINGS = ("relevantwindows", "timestamps", "timestamp", "segment", "span", "ts")
_RATE = re.compile(r"(\d+(?:[.,]\d+)?)\s*fps")
_UNITS = {
    r"ms|msecs?|milliseconds?": 1000.0,
    r"mins?|minutes?": 1 / 60,
    r"s|secs?|seconds?|(h+:)?m+:s+\S*|ss\.msec": 1.0,
}
_UNIT = re.compile(
    r"(.+?)(?:\s*[(\[](.*)[)\]]|(?:[\s_-]+(?:in[\s_])?|(?=frame|ms|sec))"
    rf"(s|secs?|seconds?|ms|milliseconds|mins?|minutes|frames?|{'|'.join(ELAN_UNITS)}))\W*"
)


def per_second(unit: str) -> float | None:
    """How many of `unit` make a second. None if it is no unit, or frames of no stated rate."""
    unit = unit.strip().lower().removeprefix("in ")
    if rate := _RATE.search(unit):
        return float(rate[1].replace(",", ".")) or None
    return next((count for pattern, count in _UNITS.items() if re.fullmatch(pattern, unit)), None)


def is_unit(text: str) -> bool:
    return per_second(text) is not None or text.strip().lower().startswith("frame")


def read_header(names: Sequence[str]) -> list[Column | None]:
    """None for a column with no name."""
    columns = [column_named(name) if snake_case(name) else None for name in names]
    stems = [_stem_and_unit(name) for name in names]
    for column, spellings in _SPELLINGS.items():
        order = spellings.split()
        ranks = [
            (unit.startswith("frame"), order.index(stem), len(unit), index)  # `start_timestamp` before `start_frame`
            for index, (stem, unit) in enumerate(stems)
            if stem in order
        ]
        if ranks:
            index = min(ranks)[-1]
            columns[index] = column._replace(unit=stems[index][1] if column.kind == "time" else "")
    spans = [index for spelling in _SPANS_SPELLINGS for index, (stem, _) in enumerate(stems) if stem == spelling]
    if spans and not any(column and column.key in (START.key, END.key) for column in columns):
        columns[spans[0]] = SPANS._replace(unit=stems[spans[0]][1])
        return [VIDEO_DURATION if column == DURATION else column for column in columns]
    return columns


def lacking(columns: Sequence[Column | None], uncaptioned: bool = False, file_name: str = "") -> list[str]:
    """Which of an event's start, end and caption have no column.

    A list of whole clips needs no times. It must be named `metadata` or have only two columns, so that a table
    whose times have unknown names is not mistaken for one.
    """
    keys = {column.key for column in columns if column and column.owner == "event"}
    if any(column and column[:3] == SPANS[:3] for column in columns):
        keys |= {START.key, END.key}
    is_clip_list = "metadata" in file_name.lower() or sum(map(bool, columns)) == 2
    if is_clip_list and UUID in columns and {CAPTION, PROMPT} & {*columns} and not {START.key, END.key} & keys:
        return []
    uncaptioned |= is_elan(columns)  # a tier will give the captions
    needs = {"start": {START.key}, "end": {END.key, DURATION.key}} | ({} if uncaptioned else {"caption": {CAPTION.key}})
    return [name for name, choices in needs.items() if keys.isdisjoint(choices)]


def is_elan(columns: Sequence[Column | None]) -> bool:
    return any(column and column.unit in ELAN_UNITS for column in columns)


def column_named(name: str) -> Column:
    name = snake_case(name)
    if name in _MEV:
        return _MEV[name]
    if name.startswith(SCORE_PREFIX):
        return Column("scores", name.removeprefix(SCORE_PREFIX), "number")
    if name.startswith("global_"):
        return Column("prompt", name.removeprefix("global_"))
    return Column("event", name, "flag" if name.startswith(FLAG_PREFIXES) else "text")


@lru_cache(maxsize=4096)
def name_of(owner: Owner, key: str) -> tuple[str, Kind] | None:
    """The column that a value is written to, if there is one that reads back as the same key."""
    prefix = {"prompt": "global_", "scores": SCORE_PREFIX}.get(owner, "")
    name = next((name for name, column in _MEV.items() if column[:2] == (owner, key)), prefix + key)
    header = ["uuid", "start_time", "end_time", "event_caption", name]
    column = read_header(list(dict.fromkeys(header)))[header.index(name)]
    plain = name == snake_case(name) and key != EXTRA
    return (name, column.kind) if plain and column and column[:2] == (owner, key) else None


def _stem_and_unit(name: str) -> tuple[str, str]:
    name = name.strip().lower()
    stem, unit = (match[1], match[2] or match[3] or "") if (match := _UNIT.fullmatch(name)) else (name, "")
    return snake_case(stem).replace("_", ""), unit
