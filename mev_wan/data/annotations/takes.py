"""What every annotation format is read into."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NamedTuple

from mev_wan.errors import InputError
from mev_wan.timeline import Event, Timeline
from mev_wan.timeline.events import event_order
from mev_wan.timeline.fields import as_mapping, text_field

PROMPT_KEYS = {"short": "short_caption", "middle": "middle_caption", "long": "long_caption"}
UNCAPTIONED = "(no caption yet)"  # since an Event's caption cannot be empty; saved as "" with NEEDS_CAPTION
NEEDS_CAPTION = "needs_caption"
RELEASE_HASH = "raw_720p_sha256"
SOURCE_VIDEO = "source_video"  # where several takes describe one video


@dataclass(frozen=True, slots=True)
class EventRecord:
    """What the annotations say of an event besides its caption and span.

    `fields` is its whole entry under MEV's names. `metadata` holds labels that only the release's tables have.
    """

    event_id: str | None = None
    filename: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    metadata: Mapping[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Take:
    """One annotated video. `records[i]` belongs to `timeline.events[i]`.

    `fields` is its entry without the events. `metadata` holds what only the release's tables have.
    """

    id: str
    timeline: Timeline
    records: tuple[EventRecord, ...] = ()
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    metadata: Mapping[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def from_events(
        cls, id: str, prompt: str, events: Iterable[tuple[Event, EventRecord]], fields: Mapping[str, Any]
    ) -> "Take":
        """Each record follows its event when the timeline puts them in order."""
        pairs = sorted(events, key=lambda pair: event_order(pair[0]))
        return cls(id, Timeline(prompt, [pair[0] for pair in pairs]), tuple([pair[1] for pair in pairs]), fields)

    def with_events(self, events: Iterable[tuple[Event, EventRecord]]) -> "Take":
        return replace(Take.from_events(self.id, self.timeline.prompt, events, self.fields), metadata=self.metadata)

    @property
    def events_with_records(self) -> list[tuple[Event, EventRecord]]:
        """A take that was built without records gets empty ones."""
        return list(zip(self.timeline.events, self.records or repeat(EventRecord()), strict=False))

    def unannotated_seconds(self, start: float, end: float) -> float:
        """How much of this stretch lies in no event."""
        missing, reached = 0.0, start
        for event in self.timeline.events:
            missing += max(0.0, min(event.start, end) - reached)
            reached = max(reached, event.end)
        return missing + max(0.0, end - reached)

    @property
    def prompts(self) -> dict[str, str]:
        """Those of the "short", "middle" and "long" global captions that the take has. Never an empty dict."""
        return global_captions(self.fields.get("global_prompt")) or {"short": self.timeline.prompt}


class Skipped(NamedTuple):
    """An event or a take that was left out."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@contextmanager
def skipping(place: str, skipped: list[Skipped]) -> Iterator[None]:
    """An InputError ends the block, and is added to `skipped`."""
    try:
        yield
    except InputError as error:
        skipped.append(Skipped(place, str(error)))


def global_captions(global_prompt: object) -> dict[str, str]:
    """The captions in an entry's `global_prompt`, shortest first."""
    if global_prompt is None or isinstance(global_prompt, str):
        return {"short": text} if (text := (global_prompt or "").strip()) else {}
    fields = as_mapping(global_prompt, "short_caption")
    return {length: text for length, key in PROMPT_KEYS.items() if (text := text_field(fields, key))}


def shortest_caption(global_prompt: object) -> str:
    return next(iter(global_captions(global_prompt).values()), "")
