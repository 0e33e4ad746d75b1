"""The videos of a folder, each with the events that it was asked to show."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from mev_wan.evaluation.documents import read_document
from mev_wan.evaluation.matching import find_videos
from mev_wan.evaluation.results import Target, VideoResult
from mev_wan.timeline.fields import as_mapping, located
from mev_wan.timeline.files import parse_timeline


class Asked(NamedTuple):
    prompt: str = ""
    events: tuple[Target, ...] = ()


def videos_with_events(source: Path, known: Mapping[Path, Asked]) -> dict[Path, Asked]:
    """One file, or all under a folder. What `known` says of a resolved path wins over a sidecar."""
    videos = [source] if source.is_file() else find_videos(source)
    return {video: known.get(video.resolve()) or _from_sidecar(video) for video in videos}


def asked_in(results: Iterable[VideoResult]) -> dict[Path, Asked]:
    return {result.video.resolve(): Asked(result.prompt, result.events) for result in results if result.events}


def _from_sidecar(video: Path) -> Asked:
    for sidecar in filter(Path.is_file, (video.with_name(f"{video.name}.json"), video.with_suffix(".json"))):
        with located(sidecar):
            content = read_document(sidecar)
            fields = as_mapping(content, "timeline") if isinstance(content, dict) else {}
            if "timeline" in fields:
                with located("timeline"):
                    timeline = parse_timeline(fields["timeline"]).scaled_to(1.0)
                return Asked(timeline.prompt, tuple(Target(e.caption, e.start, e.end) for e in timeline.events))
    return Asked()
