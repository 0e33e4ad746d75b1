"""The JSON formats, told apart by their keys: MEV, ActivityNet Captions, YouCook2, StoryBench and MEV-Eval records."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unicodedata import normalize

from mev_wan.data.formats.cells import read_number
from mev_wan.data.formats.entries import Entry, Fields, id_field
from mev_wan.data.formats.json_stream import json_items
from mev_wan.data.labels import snake_case
from mev_wan.data.splits import SOURCE_VIDEO
from mev_wan.data.takes import PROMPT_KEYS, Skipped
from mev_wan.data.text import open_text
from mev_wan.errors import InputError
from mev_wan.timeline.fields import as_mapping, list_field, text_field

STORYBENCH_FPS = 8
RECORD_IDS = "event_ids"  # stays in the entry of a MEV-Eval record, and marks it

Events = list[Fields | InputError]


def json_entries(path: Path) -> Iterator[Entry | Skipped]:
    waiting: list[Skipped] = []  # until the file is known to be annotations at all
    number, recognised = 0, False
    with open_text(path) as file:
        for key, item in json_items(file):
            if key is not None and not isinstance(item, dict) and (not recognised or key.strip().lower() in _NOTES):
                continue  # a remark on the whole file
            number += 1
            place = f"video {number}"
            try:
                fields = as_mapping(item, "a video's id and events")
                if (layout := next(filter(fields.__contains__, _LAYOUTS), None)) is None:
                    raise InputError("has no events")
                recognised = True
                if key is not None:
                    fields.setdefault("uuid", key)
                entry = Entry(place, fields, _LAYOUTS[layout](fields))
            except InputError as error:
                name = key or (item.get("uuid") if isinstance(item, dict) else None)
                waiting.append(Skipped(f"{place} ({name})" if name else place, str(error)))
            else:
                yield from waiting
                waiting.clear()
                yield entry
    if number and not recognised:
        raise InputError(f"not annotations in a known format: no entry has any of the keys {', '.join(_LAYOUTS)}")
    yield from waiting


def each_event(items: list[Any], respell: Callable[[Any], Fields]) -> Events:
    events: Events = []
    for item in items:
        try:
            events.append(respell(item))
        except InputError as error:
            events.append(error)
    return events


def _mev(fields: Fields) -> Events:
    return each_event(_pop_list(fields, "events"), lambda item: as_mapping(item, "caption, start_time and end_time"))


def _activitynet(fields: Fields) -> Events:
    return each_event(_pairs(fields, "timestamps", "sentences"), lambda pair: _timed(*pair))


def _youcook2(fields: Fields) -> Events:
    def respell(item: object) -> Fields:
        step = as_mapping(item, "segment and sentence")
        return _timed(step.pop("segment", None), step.pop("sentence", None)) | step

    return each_event(_pop_list(fields, "annotations"), respell)


def _storybench(fields: Fields) -> Events:
    pairs = _pairs(fields, "exact_frames_per_prompt", "texts")
    edges = [0.0]
    for given, _ in pairs:
        count = read_number(str(given).strip())
        if not isinstance(count, float) or count < 0:
            raise InputError(f"the frame count of event {len(edges)} is not a number, so later events have no start")
        edges.append(edges[-1] + count / STORYBENCH_FPS)
    fields["uuid"] = id_field(fields, "comment")
    if fields["uuid"] is None:
        raise InputError("has no comment, which is its id")
    fields["global_prompt"] = {PROMPT_KEYS["short"]: text_field(fields, "background")}
    if source := text_field(fields, "npz_video"):
        fields[SOURCE_VIDEO] = source
    return [_timed(edges[index : index + 2], text) for index, (_, text) in enumerate(pairs)]


def _eval_record(fields: Fields) -> Events:
    """A record holds no times: `eval_records` looks for them."""
    source = id_field(fields, "uuid")
    ids = fields.setdefault(RECORD_IDS, list(range(1, len(list_field(fields, "event_captions")) + 1)))
    pairs = _pairs(fields, RECORD_IDS, "event_captions")
    length = snake_case(normalize("NFKC", text_field(fields, "global_caption_type")))
    key = PROMPT_KEYS.get(length, PROMPT_KEYS["short"])
    fields |= {"uuid": id_field(fields, "id") or source, SOURCE_VIDEO: source, RECORD_IDS: ids}
    fields["global_prompt"] = {key: text_field(fields, "global_caption")}
    return [{"event_id": event_id, "caption": caption} for event_id, caption in pairs]


def _timed(span: object, caption: object) -> Fields:
    if not isinstance(span, list) or len(span) != 2:
        raise InputError("its span must be a list of a start and an end")
    return {"start_time": span[0], "end_time": span[1], "caption": caption}


def _pairs(fields: Fields, first: str, second: str) -> list[tuple[Any, Any]]:
    left, right = _pop_list(fields, first), _pop_list(fields, second)
    if len(left) != len(right):
        raise InputError(f"has {len(left)} {first} but {len(right)} {second}, so they cannot be matched")
    return list(zip(left, right, strict=True))


def _pop_list(fields: Fields, key: str) -> list[Any]:
    items = list_field(fields, key)
    del fields[key]
    return items


_NOTES = ("total_videos", "version")
_LAYOUTS: dict[str, Callable[[Fields], Events]] = {
    "events": _mev,
    "timestamps": _activitynet,
    "annotations": _youcook2,
    "texts": _storybench,
    "event_captions": _eval_record,
}
