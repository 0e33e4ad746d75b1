"""Which groups of events a dataset yields, in which buckets, and why the rest is left out. Needs no model or video."""

import math
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mev_wan.data import Skipped, Splits, Subset, Take, read_annotations
from mev_wan.data.annotations.takes import PROMPT_KEYS
from mev_wan.errors import InputError
from mev_wan.files.stored import read_stored
from mev_wan.models.sampling import Sampling, VideoGrid
from mev_wan.timeline import EventGroup, Timeline, event_groups
from mev_wan.timeline.groups import cut_groups
from mev_wan.training.cache.connectives import cut_captions

REAL_SPEED = 1.15  # the largest speed-up that still counts as real speed
MAX_UNFILMED = 0.25  # seconds; frames held between per-event files would teach the model to freeze in a gap


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[tuple[int, int], ...]  # height and width
    lengths: tuple[int, ...]  # in frames
    fps: float

    @classmethod
    def of(cls, settings: Sampling, sizes: Iterable[tuple[int, int]] = (), lengths: Iterable[int] = ()) -> "Buckets":
        """Where none is named, the settings' own."""
        return cls(
            tuple(sorted(set(sizes))) or ((settings.height, settings.width),),
            tuple(sorted(set(lengths))) or (settings.num_frames,),
            settings.fps,
        )

    def with_shorter_lengths(self, stride: int) -> "Buckets":
        """Adds lengths that shrink by a fifth at each step: enough for any clip to play near its real speed, and few
        enough for clips to share batches."""
        lengths = [self.lengths[0]]
        while (steps := lengths[0] // stride) > 1:
            lengths.insert(0, stride * min(steps - 1, round(0.8 * steps)) + 1)
        return replace(self, lengths=(*lengths, *self.lengths[1:]))

    def check(self, grid: VideoGrid) -> None:
        for height, width in self.sizes:
            for length in self.lengths:
                grid.check(Sampling().replace(height=height, width=width, num_frames=length))

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The nearest aspect ratio, and of equal ones the nearest area."""

        def distance(size: tuple[int, int]) -> tuple[float, float]:
            rows, columns = math.log(size[0] / height), math.log(size[1] / width)
            return round(abs(rows - columns), 9), abs(rows + columns)

        return min(self.sizes, key=distance)

    def length_for(self, group: EventGroup, max_speedup: float | None) -> int:
        """The length nearest to the group's own among those within `max_speedup`, or else the longest."""
        natural = (group.end - group.start) * self.fps
        allowed = [n for n in self.lengths if max_speedup is None or group.speedup(n, self.fps) <= max_speedup]
        return min(allowed, key=lambda length: (abs(length - natural), -length), default=self.lengths[-1])


@dataclass(frozen=True)
class Grouping:
    buckets: Buckets
    min_events: int
    max_events: int
    longest_only: bool
    max_speedup: float | None
    subset: Subset
    real_speed: bool  # cut takes to fit the buckets; otherwise squeeze every run of whole events, as the paper does

    def groups(self, take: Take, skipped: list[Skipped]) -> list[EventGroup]:
        """The take's groups. What is left out is added to `skipped`."""
        if len(take.timeline.events) < self.min_events:
            skipped.append(skipped_take(take, f"it has fewer than {self.min_events} events"))
            return []
        if self.real_speed:
            groups = self._cut(take)
        else:
            groups = event_groups(take.timeline, self.min_events, self.max_events, self.longest_only)
        kept = []
        for group in groups:
            if len(group.events) < self.min_events:
                skipped.append(skipped_group(take, group, f"it has fewer than {self.min_events} events"))
            elif reason := self.subset.rejects(take, group) or self._too_fast(group):
                skipped.append(skipped_group(take, group, reason))
            else:
                kept.append(group)
        return kept

    def length(self, group: EventGroup) -> int:
        return self.buckets.length_for(group, self.max_speedup)

    def _cut(self, take: Take) -> list[EventGroup]:
        seconds = self.buckets.lengths[-1] / self.buckets.fps
        max_gap = MAX_UNFILMED if any(record.filename for record in take.records) else seconds / 2
        return cut_groups(take.timeline, seconds, seconds * (self.max_speedup or REAL_SPEED), max_gap, self.max_events)

    def _too_fast(self, group: EventGroup) -> str | None:
        if self.max_speedup is None or self.real_speed:
            return None
        speedup = group.speedup(self.length(group), self.buckets.fps)
        return f"its speed-up of {speedup:.2f} is over {self.max_speedup:g}" if speedup > self.max_speedup else None


@dataclass(frozen=True)
class Plan:
    settings: Sampling
    takes: list[tuple[Take, list[EventGroup]]]
    skipped: list[Skipped]
    annotated: list[Take]  # also those with no group, which a split must still place
    grouping: Grouping
    baselines: bool
    prompts: Collection[str]
    split: Path | None
    excluded: Set[str]
    restored: Set[str]

    def prompt_texts(self, take: Take) -> dict[str, str]:
        """The global captions asked for. A take with none of them keeps its shortest."""
        offered = list(take.prompts.items())
        return dict([pair for pair in offered if pair[0] in self.prompts] or offered[:1])

    def baseline_texts(self, group: EventGroup) -> list[str]:
        """The flat prompt and then the Ultra-Wan captions, if they were asked for."""
        if not self.baselines:
            return []
        return [Timeline(group.prompt, group.events).flat_prompt(), *cut_captions(group.events)]

    def texts_of(self, take: Take, groups: list[EventGroup]) -> set[str]:
        texts = set(self.prompt_texts(take).values())
        for group in groups:
            texts.update((event.caption for event in group.events), self.baseline_texts(group))
        return texts


def plan_groups(
    annotations: Path,
    settings: Sampling,
    min_events: int = 2,
    max_events: int = 5,
    longest_only: bool = False,
    max_speedup: float | None = None,
    baselines: bool = False,
    *,
    buckets: Buckets | None = None,
    prompts: Collection[str] = tuple(PROMPT_KEYS),
    subset: Subset | None = None,
    split: Path | None = None,
    excluded: Set[str] = frozenset(),
    restored: Set[str] = frozenset(),
    time_unit: str | None = None,
    real_speed: bool = False,
) -> Plan:
    """The split and the two lists go by content as well as by id, so `prepare` applies them after hashing."""
    if max_speedup is not None and not max_speedup > 0:
        raise InputError(f"max_speedup must be a positive number, not {max_speedup}")
    if not 1 <= min_events <= max_events:
        raise InputError(f"groups need 1 ≤ min_events ≤ max_events, not {min_events} and {max_events}")
    if real_speed and max_speedup is not None and max_speedup < 1:
        raise InputError(f"max_speedup must be at least 1 for clips at their real speed, not {max_speedup}")
    if unknown := set(prompts).difference(PROMPT_KEYS):
        raise InputError(f"the prompt lengths are {', '.join(PROMPT_KEYS)}, not {min(unknown)!r}")
    if split is not None and split.exists():
        read_stored(split, Splits)  # refused now, and not after all the footage has been hashed
    buckets = buckets or Buckets.of(settings)
    grouping = Grouping(buckets, min_events, max_events, longest_only, max_speedup, subset or Subset(), real_speed)
    skipped: list[Skipped] = []
    annotated = read_annotations(annotations, on_skip=skipped.append, time_unit=time_unit, uncaptioned=False)
    grouping.subset.check(annotated)
    takes = [(take, groups) for take in annotated if (groups := grouping.groups(take, skipped))]
    if not takes:
        raise InputError(f"{annotations}: no group of events to train on" + (f" ({skipped[0]})" if skipped else ""))
    return Plan(settings, takes, skipped, annotated, grouping, baselines, prompts, split, excluded, restored)


def skipped_take(take: Take, reason: str) -> Skipped:
    return Skipped(f"take {take.id}", reason)


def skipped_group(take: Take, group: EventGroup, reason: str) -> Skipped:
    events = f"events {group.first + 1} to {group.indices[-1] + 1}"
    return Skipped(f"take {take.id}, {events} ({group.start:g} to {group.end:g} s)", reason)


def describe_speedups(speedups: list[float]) -> str:
    lowest, median, high, highest = np.percentile(speedups, [0, 50, 90, 100])
    return f"{lowest:.2f}× to {highest:.2f}× (median {median:.2f}×, 90th percentile {high:.2f}×)"
