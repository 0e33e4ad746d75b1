"""Prompts: records whose events have been given their shares of the video, from the annotated durations."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from mev_wan.data import Skipped, read_annotations
from mev_wan.data.annotations.formats.entries import Entry, build_takes
from mev_wan.data.annotations.formats.json_files import json_entries
from mev_wan.data.annotations.labels import labels_of
from mev_wan.data.annotations.mev_metadata import add_metadata
from mev_wan.data.annotations.takes import EventRecord, Take
from mev_wan.data.names import name_keys, search_keys
from mev_wan.data.splits import content_of
from mev_wan.errors import InputError, located
from mev_wan.evaluation.protocol.records import Record
from mev_wan.timeline import Event, Timeline
from mev_wan.timeline.fields import seconds_field

TOLERANCE = 0.01  # of the video, which is under a frame of 81
INSTANT = 1e-6  # seconds; replaces a duration of 0, which no Event can have
Annotated = list[tuple[Event, EventRecord]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """An event as it was asked for. The official files keep only its `start` and `end`."""

    caption: str
    start: float  # as a fraction of the video
    end: float
    duration: float | None = None  # annotated seconds
    attributes: Mapping[str, bool] = field(default_factory=dict, hash=False)  # such as has_animal

    @property
    def share(self) -> float:
        return self.end - self.start


class Asked(NamedTuple):
    """What a video was asked to show, as far as its record, its result or the .json beside it says."""

    prompt: str = ""
    events: tuple[Target, ...] = ()
    timed: bool = True  # whether the events' spans are known

    def difference(self, other: "Asked") -> str | None:
        """The first disagreement, in words. Anything that either side does not know is skipped."""
        if not self.events or not other.events:
            return None
        if len(self.events) != len(other.events):
            return f"{len(self.events)} events against {len(other.events)}"
        pairs = list(enumerate(zip(self.events, other.events, strict=True), 1))
        texts = [(f"event {n}", ours.caption, theirs.caption) for n, (ours, theirs) in pairs]
        for name, first, second in (*texts, ("the global prompt", self.prompt, other.prompt)):
            if first and second and first.split() != second.split():
                return f"{name} is {first!r} against {second!r}"
        for n, (ours, theirs) in pairs if self.timed and other.timed else ():
            if max(abs(ours.start - theirs.start), abs(ours.end - theirs.end)) > TOLERANCE:
                spans = " against ".join(f"{100 * event.start:.0f}–{event.end:.0%}" for event in (ours, theirs))
                return f"event {n} takes {spans} of the video, as with equal shares or other annotations"
        return None


@dataclass(frozen=True)
class Prompt:
    """A record whose events have their places in the video."""

    record: Record
    targets: tuple[Target, ...]
    sources: tuple[str, ...] = ()  # every name and hash of the video that it describes

    @property
    def asked(self) -> Asked:
        return Asked(self.record.global_caption, self.targets)

    def timeline(self, seconds: float) -> Timeline:
        events = (Event(target.caption, target.start * seconds, target.end * seconds) for target in self.targets)
        return Timeline(self.record.global_caption, events)


def with_seeds(prompts: Iterable[Prompt], seeds: Sequence[int] | None = None) -> list[tuple[Prompt, int]]:
    """A prompt and a seed for each video. `seeds` select among a record's draws, or are used if it lists none."""
    if not all(0 <= seed < 2**64 for seed in seeds or ()):
        raise InputError("a seed must be between 0 and 2⁶⁴ − 1")
    pairs = [(prompt, seed) for prompt in prompts for seed in set(prompt.record.seeds or seeds or [0])]
    pairs = [(prompt, seed) for prompt, seed in pairs if not seeds or seed in seeds]
    if undrawn := set(seeds or ()) - {seed for _, seed in pairs}:
        raise InputError(f"no record was drawn with seed {min(undrawn)}")
    return sorted(pairs, key=lambda pair: pair[1])


def place_events(records: Iterable[Record], takes: Iterable[Take] | None) -> list[Prompt]:
    """Events share the video in proportion to their annotated durations, or equally where there are none."""
    by_id = {take.id: take for take in takes or ()}
    found = [(record, _annotated(record, by_id[record.uuid]) if record.uuid in by_id else []) for record in records]
    if takes is not None and (lacking := [record.id for record, events in found if not events]):
        if len(lacking) == len(found):
            raise InputError(f"the annotations hold the events of no record, such as {lacking[0]}; see `equal_shares`")
        message = "The annotations lack the events of %d of the records, which get equal shares: %s"
        logger.warning(message, len(lacking), ", ".join(lacking))
    owners = Counter(key for id in {*by_id, *(record.uuid for record, _ in found)} for key in name_keys(id))
    return [
        Prompt(record, tuple(_targets(record, events)), _sources(record, by_id.get(record.uuid), owners))
        for record, events in found
    ]


def _sources(record: Record, take: Take | None, owners: Counter[str]) -> tuple[str, ...]:
    """The video's names and hashes. Other spellings count only if no other video has them, and it is not hashed."""
    stated = content_of([take], {})[take.id] if take else set()
    own, hashed = name_keys(record.uuid), not stated.issuperset(record.source_hashes)
    names = [] if hashed else [key for key in search_keys(record.uuid) if owners[key] <= (key in own)]
    return record.uuid, *sorted({*names, *record.source_hashes, *stated})


def _targets(record: Record, events: Annotated) -> Iterator[Target]:
    facts: list[tuple[float | None, dict[str, bool]]]
    facts = [(event.duration, labels_of(entry).flags) for event, entry in events] or [(None, {})] * record.event_count
    edges = [0.0, *accumulate(duration or 1.0 for duration, _ in facts)]
    for caption, (start, end), fact in zip(record.event_captions, pairwise(edges), facts, strict=True):
        yield Target(caption, start / edges[-1], end / edges[-1], *fact)


def _annotated(record: Record, take: Take) -> Annotated:
    """The official README treats `event_ids` as ids, and its code as positions. Use whichever fits the captions."""
    events = take.events_with_records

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
    shifted = numbered and 0 < same_captions(by_place) < record.event_count  # an unreadable event was dropped
    return [] if shifted else by_place


def read_durations(path: Path, time_unit: str | None = None) -> tuple[list[Take], list[Skipped]]:
    """Annotations as the official evaluator reads them: an event needs only its `event_id` and `duration`."""
    skipped: list[Skipped] = []
    if path.suffix.lower() != ".json":
        return read_annotations(path, skipped.append, time_unit=time_unit, uncaptioned=True), skipped
    with located(path):
        results = list(build_takes(map(_end_to_end, json_entries(path, time_unit)), uncaptioned=True))
    takes = [result for result in results if isinstance(result, Take)]
    skipped += [result for result in results if isinstance(result, Skipped)]
    return takes, [*skipped, *add_metadata(takes, path)]


def _end_to_end(entry: Entry | Skipped) -> Entry | Skipped:
    """If every event states a duration, lay the events end to end in order of id. Otherwise keep their times."""
    if isinstance(entry, Skipped) or any(isinstance(event, InputError) for event in entry.events):
        return entry
    events = [event for event in entry.events if isinstance(event, dict)]
    with suppress(TypeError, ValueError, OverflowError):
        events.sort(key=lambda event: float(event.get("event_id", 0)))
    with suppress(InputError):
        durations = [seconds for event in events if (seconds := seconds_field(event, "duration")) is not None]
        if len(durations) == len(events) and all(seconds >= 0 for seconds in durations):
            entry.fields.pop("duration", None)  # overlapping events outlast their video
            start = 0.0
            for event, seconds in zip(events, durations, strict=True):
                event |= {"start_time": start, "end_time": (start := start + (seconds or INSTANT))}
    return entry
