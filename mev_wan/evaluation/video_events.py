"""The events that a video was asked to show, and whether its record, its prompt and its scores agree on them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.errors import InputError, located
from mev_wan.evaluation.documents import read_document
from mev_wan.evaluation.matching import find_videos
from mev_wan.evaluation.results import Target, VideoResult
from mev_wan.timeline.fields import as_mapping
from mev_wan.timeline.files import parse_timeline

TOLERANCE = 0.01  # of the video, which is under a frame of 81


class Asked(NamedTuple):
    prompt: str = ""
    events: tuple[Target, ...] = ()
    timed: bool = True  # whether the events' spans are known

    @classmethod
    def of(cls, result: VideoResult) -> "Asked":
        return cls(result.prompt, result.events, result.timed)

    def difference(self, other: "Asked") -> str | None:
        """The first thing that both know and disagree on, in words."""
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
                return f"event {n} takes {spans} of the video, as with --equal-shares or other annotations"
        return None


def videos_with_events(source: Path, known: Mapping[Path, Asked]) -> dict[Path, Asked]:
    """One file, or all under a folder. `known` is by resolved path, and must agree with any sidecar."""
    videos = {}
    for video in [source] if source.is_file() else find_videos(source):
        if asked := known.get(video.resolve()):
            check_sidecar(video, asked)
        videos[video] = asked or _from_sidecar(video)[0]
    return videos


def asked_in(results: Iterable[VideoResult]) -> dict[Path, Asked]:
    return {result.video.resolve(): Asked.of(result) for result in results if result.events}


def check_sidecar(video: Path, asked: Asked) -> Mapping[str, Any]:
    """Refuse a video that was generated from another timeline. Returns its sidecar's keys."""
    try:
        made, fields = _from_sidecar(video)
    except InputError:  # another tool's file
        return {}
    if cause := made.difference(asked):
        raise InputError(
            f"{video}: the .json beside it says that it was generated for another prompt: {cause}. Use the records "
            "and shares that it was generated with, or generate it again"
        )
    return fields


def _from_sidecar(video: Path) -> tuple[Asked, Mapping[str, Any]]:
    for sidecar in filter(os.path.isfile, (video.parent / f"{name}.json" for name in (video.name, video.stem))):
        with located(sidecar):
            content = read_document(sidecar)
            fields = as_mapping(content, "timeline") if isinstance(content, dict) else {}
            if "timeline" in fields:
                with located("timeline"):
                    timeline = parse_timeline(fields["timeline"]).scaled_to(1.0)
                events = tuple(Target(event.caption, event.start, event.end) for event in timeline.events)
                return Asked(timeline.prompt, events), fields
    return Asked(), {}
