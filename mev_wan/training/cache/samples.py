"""From a plan and what the footage turned out to be, to the samples that the cache will hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mev_wan.data import Footage, Skipped, Take
from mev_wan.data.splits import Split
from mev_wan.errors import InputError
from mev_wan.timeline import EventGroup
from mev_wan.training.cache.encoders import Encoders
from mev_wan.training.cache.manifest import Sample, content_key
from mev_wan.training.cache.plan import MAX_UNFILMED, Plan, skipped_group, skipped_take
from mev_wan.training.cache.survey import Survey

_ROUNDING = 1e-3  # seconds by which an event may end past its video, as times are written


class Chosen(NamedTuple):
    """A sample, and the footage that it is made from."""

    sample: Sample
    take: Take
    fingerprint: str
    group: EventGroup


@dataclass
class Selection:
    """The samples to cache, and what was left out or clipped on the way."""

    plan: Plan
    footage: Footage
    encoders: Encoders
    chosen: list[Chosen] = field(default_factory=list)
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
        lost = {one.take.id: one for one in self.chosen if one.sample.latents in unread}
        self.skipped += [skipped_take(one.take, unread[one.sample.latents]) for one in lost.values()]
        self.chosen = [one for one in self.chosen if one.take.id not in lost]

    def samples(self) -> list[Sample]:
        if not self.chosen:
            raise InputError(f"nothing is left to cache; the first to be left out is {self.skipped[0]}")
        return [one.sample for one in self.chosen]

    def _add(self, take: Take, groups: list[EventGroup], survey: Survey, split: Literal["train", "validation"]) -> None:
        if survey.seconds is not None and take.timeline.duration > survey.seconds + _ROUNDING:
            if (shorter := self._clip(take, survey.seconds)) is None:
                return
            take, groups = shorter, self.plan.groups(shorter, self.skipped)
        size = self.plan.buckets.size_for(*survey.size) if survey.size else self.plan.buckets.sizes[0]
        # With one file for each event, the events' spans decide which frames are read, so they enter the key.
        spans = [(event.start, event.end) for event in take.timeline.events] if survey.seconds is None else None
        source = content_key(self.encoders.fingerprint, survey.fingerprint, spans, *survey.corrections)
        for group in groups:
            if (gap := self.footage.unfilmed_seconds(take, group.start, group.end)) > MAX_UNFILMED:
                self.skipped.append(skipped_group(take, group, f"{gap:.2f} s between its events' files has no footage"))
            else:
                sample = self._sample(take, group, source, size, split)
                self.chosen.append(Chosen(sample, take, survey.fingerprint, group))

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
        frames = self.plan.buckets.length_for(group, self.plan.max_speedup)
        fps, key = self.plan.settings.fps, self.encoders.text_key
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
