"""Adding labels to a take, together with who made them.

A video's entry and each event's hold `labelled_by`, which maps a field's name to its maker. An event's start and end
count as one field, `times`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mev_wan.data.annotations.takes import UNCAPTIONED, EventRecord, Take, global_captions
from mev_wan.timeline import Event, Timeline

LABELLED_BY = "labelled_by"
TIMES = "times"
PERSON = "person"
MODEL = "model-labelled"

Span = tuple[float, float]


def spans_of(take: Take) -> list[Span]:
    return [(event.start, event.end) for event in take.timeline.events]


def records_of(take: Take) -> list[EventRecord]:
    """One for each event, even of a take that was made by hand."""
    return list(take.records or [EventRecord()] * len(take.timeline.events))


def by_model(name: str) -> str:
    return f"{MODEL}: {name}"


def makers(fields: Mapping[str, Any]) -> dict[str, str]:
    """Who made each field of `take.fields` or `record.fields`. A field with no mark came with the user's file."""
    marks = fields.get(LABELLED_BY)
    return {name: str(maker) for name, maker in marks.items()} if isinstance(marks, dict) else {}


def with_event_labels(take: Take, index: int, labels: Mapping[str, Any], by: str) -> Take:
    """`labels` go under MEV's names, such as caption, focus_object, has_animal or vbench_scores."""
    events, records = list(take.timeline.events), records_of(take)
    records[index] = replace(records[index], fields=_marked(records[index].fields, labels, list(labels), by))
    if "caption" in labels:
        events[index] = replace(events[index], caption=labels["caption"].strip() or UNCAPTIONED)
    changed = Take.from_events(take.id, take.timeline.prompt, zip(events, records, strict=True), take.fields)
    return replace(changed, metadata=take.metadata)


def with_global_labels(take: Take, labels: Mapping[str, str], by: str) -> Take:
    """`labels` go in `global_prompt`: the eight fields, and short_caption, middle_caption and long_caption."""
    given = take.fields.get("global_prompt")
    if not isinstance(given, dict):
        given = {"short_caption": take.timeline.prompt} if take.timeline.prompt else {}
    merged = given | dict(labels)
    timeline = Timeline(next(iter(global_captions(merged).values()), ""), take.timeline.events)
    return replace(take, timeline=timeline, fields=_marked(take.fields, {"global_prompt": merged}, list(labels), by))


def cut_take(id: str, edges: Sequence[float], by: str, fields: Mapping[str, Any]) -> Take:
    """Back-to-back events between `edges`, with no captions yet."""
    events = [
        (Event(UNCAPTIONED, *span), EventRecord(str(number), None, {"event_id": number, LABELLED_BY: {TIMES: by}}))
        for number, span in enumerate(pairwise(edges), 1)
    ]
    prompt = next(iter(global_captions(fields.get("global_prompt")).values()), "")
    return Take.from_events(id, prompt, events, {"uuid": id, **fields})


def _marked(fields: Mapping[str, Any], changes: Mapping[str, Any], names: list[str], by: str) -> dict[str, Any]:
    return {**fields, **changes, LABELLED_BY: makers(fields) | dict.fromkeys(names, by)}


def with_metadata_merged(take: Take) -> Take:
    """Copies what the release's `metadata/` tables say into the take's fields, so that it is written out."""
    records = tuple(replace(record, fields=_completed(record.fields, record.metadata)) for record in take.records)
    return replace(take, records=records, fields=_completed(take.fields, take.metadata))


def _completed(fields: Mapping[str, Any], row: Mapping[str, Any] | None) -> dict[str, Any]:
    return {
        **fields,
        **{key: value for key, value in (row or {}).items() if value is not None and fields.get(key) is None},
    }
