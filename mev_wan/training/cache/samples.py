"""From a plan and what the footage turned out to be, to the samples that the cache will hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mev_wan.data import Footage, Skipped, Take
from mev_wan.data.splits import Split
from mev_wan.timeline import EventGroup
from mev_wan.training.cache.encoders import Encoders
from mev_wan.training.cache.manifest import Sample, content_key
from mev_wan.training.cache.plan import MAX_UNFILMED, Plan, skipped_group, skipped_take
from mev_wan.training.cache.survey import Survey

_ROUNDING = 1e-3  # seconds by which an event may end past its video, as times are written


class TakeSamples(NamedTuple):
    """One take's samples, which all have one height and width."""

    take: Take
    fingerprint: str
    groups: list[EventGroup]
    samples: list[Sample]


@dataclass
class Selection:
    """The samples to cache, by take, and what was left out or clipped on the way."""

    plan: Plan
    footage: Footage
    encoders: Encoders
    takes: list[TakeSamples] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    clipped: list[Skipped] = field(default_factory=list)

    def collect(self, surveys: Mapping[str, Survey], left_out: Mapping[str, str], splits: Mapping[str, Split]) -> None:
        for take, groups in self.plan.takes:
            if take.id in left_out:
                self.skipped.append(skipped_take(take, left_out[take.id]))
            else:
                self._add(take, groups, surveys[take.id], "train" if splits[take.id] == "train" else "validation")

    def drop(self, unread: Mapping[str, str]) -> None:
        """Leave out each take that has one of these latents, for the reason given with it."""
        kept = []
        for chosen in self.takes:
            if reasons := [unread[sample.latents] for sample in chosen.samples if sample.latents in unread]:
                self.skipped.append(skipped_take(chosen.take, reasons[0]))
            else:
                kept.append(chosen)
        self.takes = kept

    def keys_by_video(self, empty_prompt: str) -> dict[tuple[str, str], set[str]]:
        """By take id and content hash. The empty prompt belongs to no video."""
        return {
            (chosen.take.id, chosen.fingerprint): {key for sample in chosen.samples for key in sample.keys}
            - {empty_prompt}
            for chosen in self.takes
        }

    def _add(self, take: Take, groups: list[EventGroup], survey: Survey, split: Literal["train", "validation"]) -> None:
        if survey.seconds is not None and take.timeline.duration > survey.seconds + _ROUNDING:
            if (shorter := self._clip(take, survey.seconds)) is None:
                return
            take, groups = shorter, self.plan.grouping.groups(shorter, self.skipped)
        buckets = self.plan.grouping.buckets
        size = buckets.size_for(*survey.size) if survey.size else buckets.sizes[0]
        # With one file for each event, the events' spans decide which frames are read, so they enter the key.
        spans = [(event.start, event.end) for event in take.timeline.events] if survey.seconds is None else None
        source = content_key(self.encoders.fingerprint, survey.fingerprint, spans, *survey.corrections)
        chosen = TakeSamples(take, survey.fingerprint, [], [])
        for group in groups:
            if (gap := self.footage.unfilmed_seconds(take, group.start, group.end)) > MAX_UNFILMED:
                self.skipped.append(skipped_group(take, group, f"{gap:.2f} s between its events' files has no footage"))
            else:
                chosen.groups.append(group)
                chosen.samples.append(self._sample(take, group, source, size, split))
        if chosen.samples:
            self.takes.append(chosen)

    def _clip(self, take: Take, seconds: float) -> Take | None:
        """The take, cut off where its video really ends."""
        kept = []
        for event, record in take.events_with_records:
            place = f"take {take.id}, the event from {event.start:g} to {event.end:g} s"
            if event.start >= seconds - _ROUNDING:
                self.skipped.append(Skipped(place, f"its video has ended by then, at {seconds:.2f} s"))
                continue
            if event.end > seconds + _ROUNDING:
                self.clipped.append(Skipped(place, f"it is clipped to its video's end, at {seconds:.2f} s"))
            kept.append((replace(event, end=min(event.end, seconds)), record))
        return take.with_events(kept) if kept else None

    def _sample(
        self, take: Take, group: EventGroup, source: str, size: tuple[int, int], split: Literal["train", "validation"]
    ) -> Sample:
        frames, fps, key = self.plan.grouping.length(group), self.plan.settings.fps, self.encoders.text_key
        events = group.timeline(frames, fps).events
        flat_prompt, *cut_captions = [key(text) for text in self.plan.baseline_texts(group)] or [""]
        latents = content_key("latents", source, frames, size, group.start, group.end)
        return Sample(
            take=take.id,
            first_event=group.first,
            speedup=group.speedup(frames, fps),
            split=split,
            shape=(frames, *size),
            latents=latents,
            pictures=content_key("pictures", latents) if frames > 1 else None,
            prompts={length: key(text) for length, text in self.plan.prompt_texts(take).items()},
            captions=[key(event.caption) for event in events],
            spans=[(event.start, event.end) for event in events],
            flat_prompt=flat_prompt or None,
            cut_captions=cut_captions or None,
        )
