"""Adding labels to a take, together with who made them.

A video's entry and each event's hold `labelled_by`, which maps a field's name to its maker. An event's start and end
count as one field, `times`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mev_wan.data.annotations.takes import UNCAPTIONED, EventRecord, Take, shortest_caption
from mev_wan.timeline import Event, Timeline

LABELLED_BY = "labelled_by"
TIMES = "times"
PERSON = "person"
CONFIRMED = "confirmed by a person"
MODEL = "model-labelled"

Span = tuple[float, float]


def spans_of(take: Take) -> list[Span]:
    return [(event.start, event.end) for event in take.timeline.events]


def by_model(name: str) -> str:
    return f"{MODEL}: {name}"


def makers(fields: Mapping[str, Any]) -> dict[str, str]:
    """Who made each field of `take.fields` or `record.fields`. A field with no mark came with the user's file."""
    marks = fields.get(LABELLED_BY)
    return {name: str(maker) for name, maker in marks.items()} if isinstance(marks, dict) else {}


def with_event_labels(take: Take, index: int, labels: Mapping[str, Any], by: str) -> Take:
    """`labels` go under MEV's names, such as caption, focus_object, has_animal or vbench_scores."""
    pairs = take.events_with_records
    pairs[index] = labelled_event(*pairs[index], labels, by)
    return take.with_events(pairs)


def labelled_event(event: Event, record: EventRecord, labels: Mapping[str, Any], by: str) -> tuple[Event, EventRecord]:
    caption = labels.get("caption", event.caption).strip() or UNCAPTIONED
    return replace(event, caption=caption), replace(record, fields=_marked(record.fields, labels, labels, by))


def with_global_labels(take: Take, labels: Mapping[str, str], by: str) -> Take:
    """`labels` go in `global_prompt`: the eight fields, and short_caption, middle_caption and long_caption."""
    given = take.fields.get("global_prompt")
    if not isinstance(given, dict):
        given = {"short_caption": take.timeline.prompt} if take.timeline.prompt else {}
    merged = given | dict(labels)
    timeline = Timeline(shortest_caption(merged), take.timeline.events)
    return replace(take, timeline=timeline, fields=_marked(take.fields, {"global_prompt": merged}, labels, by))


def cut_take(id: str, edges: Sequence[float], by: str, fields: Mapping[str, Any]) -> Take:
    """Back-to-back events between `edges`, with no captions yet."""
    events = [
        (Event(UNCAPTIONED, *span), EventRecord(str(number), None, {"event_id": number, LABELLED_BY: {TIMES: by}}))
        for number, span in enumerate(pairwise(edges), 1)
    ]
    return Take.from_events(id, shortest_caption(fields.get("global_prompt")), events, {"uuid": id, **fields})


def _marked(fields: Mapping[str, Any], changes: Mapping[str, Any], names: Iterable[str], by: str) -> dict[str, Any]:
    return {**fields, **changes, LABELLED_BY: makers(fields) | dict.fromkeys(names, by)}


def with_metadata_merged(take: Take) -> Take:
    """Copies what the release's `metadata/` tables say into the take's fields, so that it is written out."""
    records = tuple(replace(record, fields=_completed(record.fields, record.metadata)) for record in take.records)
    return replace(take, records=records, fields=_completed(take.fields, take.metadata))


def _completed(fields: Mapping[str, Any], row: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**fields} | {key: value for key, value in (row or {}).items() if fields.get(key) is None}
