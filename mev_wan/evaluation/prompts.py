"""The share of the video that each of a record's events gets."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat

from mev_wan.data.exclusions import plain_hash
from mev_wan.data.labels import labels_of
from mev_wan.data.splits import RELEASE_HASH, SOURCE_VIDEO
from mev_wan.data.takes import EventRecord, Take
from mev_wan.errors import InputError
from mev_wan.evaluation.records import Record
from mev_wan.evaluation.results import Target
from mev_wan.timeline import Event, Timeline

Annotated = list[tuple[Event, EventRecord]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """A record whose events have their places in the video."""

    record: Record
    targets: tuple[Target, ...]
    sources: tuple[str, ...] = ()  # every id and hash of the video that it describes

    def timeline(self, seconds: float) -> Timeline:
        events = (Event(target.caption, target.start * seconds, target.end * seconds) for target in self.targets)
        return Timeline(self.record.global_caption, events)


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
    """Events share the video in proportion to their annotated durations, or equally where there are none."""
    by_id = {take.id: take for take in takes or ()}
    found = [(record, _annotated(record, by_id[record.uuid]) if record.uuid in by_id else []) for record in records]
    if takes is not None and (lacking := [record.id for record, events in found if not events]):
        if len(lacking) == len(found):
            raise InputError(f"the annotations hold the events of no record, such as {lacking[0]}; see --equal-shares")
        message = "The annotations lack the events of %d of the records, which get equal shares: %s"
        logger.warning(message, len(lacking), ", ".join(lacking))
    return [
        Prompt(record, _targets(record, events), _sources(record, by_id.get(record.uuid))) for record, events in found
    ]


def _sources(record: Record, take: Take | None) -> tuple[str, ...]:
    fields = {**(take.metadata or {}), **take.fields} if take else {}
    stated = (plain_hash(str(fields[key])) for key in (RELEASE_HASH, SOURCE_VIDEO) if fields.get(key))
    return record.uuid, *record.source_hashes, *stated


def _targets(record: Record, events: Annotated) -> tuple[Target, ...]:
    facts: list[tuple[float | None, dict[str, bool]]]
    facts = [(event.duration, labels_of(entry).flags) for event, entry in events] or [(None, {})] * record.event_count
    edges = [0.0, *accumulate(duration or 1.0 for duration, _ in facts)]
    spans = pairwise(edge / edges[-1] for edge in edges)
    return tuple(
        Target(caption, *span, *fact) for caption, span, fact in zip(record.event_captions, spans, facts, strict=True)
    )


def _annotated(record: Record, take: Take) -> Annotated:
    """The official README calls `event_ids` ids, and its code counts them as places. The captions tell which."""
    events = list(zip(take.timeline.events, take.records or repeat(EventRecord()), strict=False))

    def pick(known: dict[str | None, tuple[Event, EventRecord]]) -> Annotated:
        wanted = [str(event_id) for event_id in record.event_ids]
        return [known[name] for name in wanted] if known.keys() >= set(wanted) else []

    def same_captions(pairs: Annotated) -> int:
        return sum(event.caption == text for (event, _), text in zip(pairs, record.event_captions, strict=False))

    by_id = pick({entry.event_id: (event, entry) for event, entry in events})
    by_place = pick({str(place): pair for place, pair in enumerate(events, 1)})
    if by_id:
        return max(by_id, by_place, key=same_captions)
    numbered = any(entry.event_id for _, entry in events)
    shifted = numbered and 0 < same_captions(by_place) < record.event_count  # past an event that could not be read
    return [] if shifted else by_place
