"""Training samples: contiguous runs of one video's events, either whole or cut to a length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mev_wan.errors import InputError
from mev_wan.timeline.events import Event, Timeline, stretch
from mev_wan.timeline.frames import allocate_frames, bind_frames, check_positive, pixel_frame_times

_SLIVER = 0.05  # seconds: less than a frame
_CONTEXT = 0.125  # the share of a group that must lie on each side of a transition, for the group to show it


class GroupLayout(NamedTuple):
    """A group over F pixel frames, padded with zeros to E events."""

    frame_counts: NDArray[np.int64]  # [E], in proportion to the durations; sums to F
    event_indices: NDArray[np.int64]  # [F], −1 in a gap, the latest starter in an overlap
    timestamps: NDArray[np.float64]  # [E,2], start and end as fractions of the group
    valid: NDArray[np.bool_]  # [E], False on padding
    spans: NDArray[np.float64]  # [E,2], start and end in source seconds since the group's start


@dataclass(frozen=True, slots=True)
class EventGroup:
    """`events` are those of a timeline from index `first` on, still in the source video's seconds."""

    prompt: str
    first: int
    events: tuple[Event, ...]
    cut_from: tuple[int, ...] = ()  # in a cut group, each event's index: a long event may outlast later ones

    @property
    def indices(self) -> Sequence[int]:
        """Where its events are in the timeline."""
        return self.cut_from or range(self.first, self.first + len(self.events))

    @property
    def start(self) -> float:
        return self.events[0].start

    @property
    def end(self) -> float:
        return max(event.end for event in self.events)

    def speedup(self, num_frames: int, fps: float) -> float:
        """How many times faster than life the sample plays."""
        check_positive(num_frames=num_frames, fps=fps)
        return (self.end - self.start) * fps / num_frames

    def source_times(self, num_frames: int) -> NDArray[np.float64]:
        """The source second that each pixel frame shows."""
        return self.start + pixel_frame_times(num_frames, num_frames) * (self.end - self.start)

    def timeline(self, num_frames: int, fps: float) -> Timeline:
        """The sample as the model sees it: shifted to 0 and scaled to fill the frames."""
        check_positive(num_frames=num_frames, fps=fps)
        return Timeline(self.prompt, stretch(self.events, self.start, self.end, num_frames / fps))

    def layout(self, num_frames: int, max_events: int | None = None) -> GroupLayout:
        count = len(self.events)
        padding = 0 if max_events is None else max_events - count
        if padding < 0:
            raise InputError(f"a group of {count} events does not fit max_events={max_events}")
        counts = allocate_frames([event.duration for event in self.events], num_frames)
        spans = np.array([(event.start, event.end) for event in self.events]) - self.start
        timestamps = spans / (self.end - self.start)
        return GroupLayout(
            frame_counts=np.pad(counts, (0, padding)),
            event_indices=bind_frames(timestamps, num_frames),
            timestamps=np.pad(timestamps, ((0, padding), (0, 0))),
            valid=np.arange(count + padding) < count,
            spans=np.pad(spans, ((0, padding), (0, 0))),
        )


def event_groups(
    timeline: Timeline, min_events: int = 2, max_events: int = 5, longest_only: bool = False
) -> list[EventGroup]:
    """Every contiguous run of events, by first event and then by size; or only those that no other run contains."""
    if not 1 <= min_events <= max_events:
        raise InputError(f"groups need 1 ≤ min_events ≤ max_events, not {min_events} and {max_events}")
    events = timeline.events
    sizes = range(min_events, min(max_events, len(events)) + 1)
    return [
        EventGroup(timeline.prompt, first, events[first : first + size])
        for first in range(len(events))
        for size in (sizes[-1:] if longest_only else sizes)
        if first + size <= len(events)
    ]


def cut_groups(timeline: Timeline, seconds: float, longest: float, max_gap: float, max_events: int) -> list[EventGroup]:
    """Groups that together show all of every event, none with more than `longest` seconds or `max_events` events.

    Events with at most `max_gap` seconds between them stay together. A run that is too long is covered by groups of
    `seconds` to `longest` each, which may overlap. An event that crosses a group's edge is shortened to fit.
    """
    groups = []
    for run in _runs(timeline, max_gap):
        for start, end in _covering_spans(run, min(seconds, longest), longest):
            parts = {
                index: replace(event, start=max(event.start, start), end=min(event.end, end))
                for index, event in enumerate(run.events, run.first)
                if min(event.end, end) - max(event.start, start) > min(_SLIVER, event.duration / 4, (end - start) / 4)
            }
            waiting = iter(parts)
            while indices := tuple(islice(waiting, max_events)):
                groups.append(EventGroup(timeline.prompt, indices[0], tuple(parts[i] for i in indices), indices))
    return groups


def _runs(timeline: Timeline, max_gap: float) -> Iterator[EventGroup]:
    events, first, reached = timeline.events, 0, timeline.events[0].end
    for index, event in enumerate(events):
        if event.start - reached > max_gap:
            yield EventGroup(timeline.prompt, first, events[first:index])
            first = index
        reached = max(reached, event.end)
    yield EventGroup(timeline.prompt, first, events[first:])


def _covering_spans(run: EventGroup, seconds: float, longest: float) -> list[tuple[float, float]]:
    """Evenly spaced spans, plus one centred on each transition that lies too near their edges to be learned."""
    first, last = run.start, run.end
    if last - first <= longest:
        return [(first, last)]
    count = math.ceil((last - first) / longest)
    length = max(seconds, (last - first) / count)
    starts = np.linspace(first, last - length, count).tolist()
    margin = _CONTEXT * length
    for transition in (event.start for event in run.events):
        shown = any(start + margin <= transition <= start + length - margin for start in starts)
        if not shown and first + margin <= transition <= last - margin:
            starts.append(min(max(transition - length / 2, first), last - length))
    return [(start, start + length) for start in sorted(set(starts))]
