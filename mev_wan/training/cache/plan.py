"""Which groups of events a dataset yields, in which buckets, and why the rest is left out. Needs no model or video."""

import math
from collections.abc import Collection, Iterable, Set
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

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
        """Without `sizes` or `lengths`, the size or the length in `settings`."""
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
        """The length nearest to the group's real length among those within `max_speedup`, or else the longest."""
        natural = (group.end - group.start) * self.fps
        allowed = [n for n in self.lengths if max_speedup is None or group.speedup(n, self.fps) <= max_speedup]
        return min(allowed, key=lambda length: (abs(length - natural), -length), default=self.lengths[-1])


@dataclass
class Plan:
    """Making one checks its options, reads the annotations, and fills `takes` with each take's groups."""

    annotations: Path
    settings: Sampling
    buckets: Buckets
    min_events: int = 2
    max_events: int = 5
    longest_only: bool = False
    max_speedup: float | None = None
    baselines: bool = False
    _: KW_ONLY
    real_speed: bool = False  # cut takes to fit the buckets, and do not squeeze runs of events as the paper does
    prompts: Collection[str] = tuple(PROMPT_KEYS)
    subset: Subset = field(default_factory=Subset)
    time_unit: str | None = None
    # These three go by content as well as by id, so `prepare` applies them after it has hashed the videos.
    split: Path | None = None
    excluded: Set[str] = frozenset()
    restored: Set[str] = frozenset()

    def __post_init__(self) -> None:
        self._check()
        self.skipped: list[Skipped] = []
        self.annotated = read_annotations(
            self.annotations, self.skipped.append, time_unit=self.time_unit, uncaptioned=False
        )
        self.subset.check(self.annotated)
        self.takes = [(take, groups) for take in self.annotated if (groups := self.groups(take, self.skipped))]
        if not self.takes:
            cause = f" ({self.skipped[0]})" if self.skipped else ""
            raise InputError(f"{self.annotations}: no group of events to train on{cause}")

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

    def _check(self) -> None:
        if self.max_speedup is not None and not self.max_speedup > 0:
            raise InputError(f"max_speedup must be a positive number, not {self.max_speedup}")
        if not 1 <= self.min_events <= self.max_events:
            raise InputError(f"groups need 1 ≤ min_events ≤ max_events, not {self.min_events} and {self.max_events}")
        if self.real_speed and self.max_speedup is not None and self.max_speedup < 1:
            raise InputError(f"max_speedup must be at least 1 for clips at their real speed, not {self.max_speedup}")
        if unknown := set(self.prompts).difference(PROMPT_KEYS):
            raise InputError(f"the prompt lengths are {', '.join(PROMPT_KEYS)}, not {min(unknown)!r}")
        if self.split is not None and self.split.exists():
            read_stored(self.split, Splits)  # refused now, and not after all the footage has been hashed

    def _cut(self, take: Take) -> list[EventGroup]:
        seconds = self.buckets.lengths[-1] / self.buckets.fps
        max_gap = MAX_UNFILMED if any(record.filename for record in take.records) else seconds / 2
        return cut_groups(take.timeline, seconds, seconds * (self.max_speedup or REAL_SPEED), max_gap, self.max_events)

    def _too_fast(self, group: EventGroup) -> str | None:
        if self.max_speedup is None or self.real_speed:
            return None
        speedup = group.speedup(self.buckets.length_for(group, self.max_speedup), self.buckets.fps)
        return f"its speed-up of {speedup:.2f} is over {self.max_speedup:g}" if speedup > self.max_speedup else None


def skipped_take(take: Take, reason: str) -> Skipped:
    return Skipped(f"take {take.id}", reason)


def skipped_group(take: Take, group: EventGroup, reason: str) -> Skipped:
    events = f"events {group.first + 1} to {group.indices[-1] + 1}"
    return Skipped(f"take {take.id}, {events} ({group.start:g} to {group.end:g} s)", reason)
