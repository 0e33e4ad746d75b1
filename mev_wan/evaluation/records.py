"""Prompt records in the official layout, and the share of the video that each of their events gets."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mev_wan.atomic import write_text
from mev_wan.data.labels import labels_of
from mev_wan.data.takes import EventRecord, Take
from mev_wan.errors import InputError
from mev_wan.evaluation.documents import read_document, validated
from mev_wan.evaluation.names import EVENT_RANGE, Identity, Seed, VariantId, prompt_key
from mev_wan.evaluation.results import Target
from mev_wan.evaluation.scoring import MAX_EVENTS
from mev_wan.timeline import Event, Timeline
from mev_wan.timeline.fields import located

Text = Annotated[str, Field(min_length=1)]


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str = ""
    uuid: Text
    event_count: int = 0
    event_range: str = ""
    prompt_variant_id: VariantId
    prompt_variant_name: str = ""
    global_caption_type: str | None = None
    structured: bool | None = None
    prompt: str = ""
    global_caption: str = ""
    event_captions: list[Text] = Field(min_length=1, max_length=MAX_EVENTS)
    event_ids: list[int] = []

    format_version: Literal[1] = 1
    seeds: list[Seed] = []  # ours: the draws that hold this record, each of which makes one video with its own seed

    @model_validator(mode="after")
    def _complete(self) -> Self:
        count = len(self.event_captions)
        self.event_range = self.event_range or f"e1-e{count}"
        if not (span := re.fullmatch(EVENT_RANGE, self.event_range)):
            raise ValueError(f"event_range must be written like e1-e4, not {self.event_range[:40]!r}")
        first = int(span[0][1:].partition("-")[0])
        self.event_ids = self.event_ids or list(range(first, first + count))
        self.event_count = self.event_count or count
        if not self.event_count == len(self.event_ids) == count:
            raise ValueError(f"has event_count {self.event_count}, {len(self.event_ids)} ids and {count} captions")
        self.id = self.id or self.key
        return self

    @property
    def key(self) -> str:
        return prompt_key(self.uuid, self.event_range, self.prompt_variant_id)

    def identity(self, seed: int) -> Identity:
        return Identity(self.uuid, self.event_range, self.prompt_variant_id, self.prompt_variant_name, seed)


@dataclass(frozen=True)
class Prompt:
    """A record whose events have their places in the video."""

    record: Record
    targets: tuple[Target, ...]

    def timeline(self, seconds: float) -> Timeline:
        events = (Event(target.caption, target.start * seconds, target.end * seconds) for target in self.targets)
        return Timeline(self.record.global_caption, events)


def read_records(path: str | Path) -> list[Record]:
    records, numbers = [], dict[str, int]()
    with located(path):
        entries = read_document(Path(path))
        if not isinstance(entries, list) or not entries:
            raise InputError("expected a list of prompt records")
        for number, entry in enumerate(entries, 1):
            with located(f"record {number}"):
                records.append(record := validated(Record, entry))
                if (first := numbers.setdefault(record.key, number)) != number:
                    raise InputError(f"has the same uuid, event_range and prompt_variant_id as record {first}")
    return records


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    write_text(Path(path), records_text(records))


def records_text(records: Iterable[Record]) -> str:
    return json.dumps([record.model_dump() for record in records], ensure_ascii=False, indent=2) + "\n"


def with_seeds(prompts: Iterable[Prompt], seeds: Sequence[int] | None = None) -> list[tuple[Prompt, int]]:
    """One pair for each video, draw by draw. `seeds` choose among a record's draws, or stand in where it names none."""
    if not all(0 <= seed < 2**64 for seed in seeds or ()):
        raise InputError("a seed must be between 0 and 2⁶⁴ − 1")
    pairs = [
        (prompt, seed)
        for prompt in prompts
        for seed in set(prompt.record.seeds or seeds or [0])
        if not seeds or seed in seeds
    ]
    if undrawn := set(seeds or ()) - {seed for _, seed in pairs}:
        raise InputError(f"no record was drawn with seed {min(undrawn)}")
    return sorted(pairs, key=lambda pair: pair[1])


def place_events(records: Iterable[Record], takes: Iterable[Take] | None) -> list[Prompt]:
    """Events share the video in proportion to their annotated durations, or equally with no `takes`."""
    by_id = None if takes is None else {take.id: take for take in takes}
    return [Prompt(record, _targets(record, by_id)) for record in records]


def _targets(record: Record, takes: Mapping[str, Take] | None) -> tuple[Target, ...]:
    facts: list[tuple[float | None, dict[str, bool]]] = [(None, {})] * record.event_count
    if takes is not None:
        if record.uuid not in takes:
            raise InputError(f"record {record.id}: the annotations have no video {record.uuid}")
        facts = [(event.duration, labels_of(entry).flags) for event, entry in _annotated(record, takes[record.uuid])]
    edges = [0.0, *accumulate(duration or 1.0 for duration, _ in facts)]
    spans = pairwise(edge / edges[-1] for edge in edges)
    return tuple(
        Target(caption, *span, *fact) for caption, span, fact in zip(record.event_captions, spans, facts, strict=True)
    )


def _annotated(record: Record, take: Take) -> list[tuple[Event, EventRecord]]:
    """The official README calls `event_ids` ids, and its code counts them as places. The captions tell which."""
    events = list(zip(take.timeline.events, take.records or repeat(EventRecord()), strict=False))
    by_id = {entry.event_id: (event, entry) for event, entry in events}
    by_place = {str(place): pair for place, pair in enumerate(events, 1)}
    wanted = [str(event_id) for event_id in record.event_ids]
    readings = [[known[name] for name in wanted] for known in (by_id, by_place) if known.keys() >= set(wanted)]
    if not readings:
        raise InputError(f"record {record.id}: the annotations of its video lack some of events {', '.join(wanted)}")

    def same_captions(pairs: list[tuple[Event, EventRecord]]) -> int:
        return sum(event.caption == text for (event, _), text in zip(pairs, record.event_captions, strict=True))

    return max(readings, key=same_captions)
