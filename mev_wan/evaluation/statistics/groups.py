"""The groups that scores are broken down by. Each function names a video's groups, in a form that sorts."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from mev_wan.evaluation.results import Target, VideoResult

SECONDS = (5, 10, 20, 40)
PERCENTS = (15, 30, 50)

Group = tuple[int, str]


def by_event_count(result: VideoResult) -> list[Group]:
    count = len(result.events)
    return [(count, f"{count} event{'s' * (count > 1)}")] if count else []


def by_duration(result: VideoResult) -> list[Group]:
    """The events' annotated seconds together: how much the video had to squeeze in."""
    seconds = [event.duration for event in result.events if event.duration is not None]
    return [_bin(sum(seconds), SECONDS, " s")] if seconds else []


def by_attribute(result: VideoResult) -> list[Group]:
    """A video has an attribute if any of its events does."""
    return sorted({(0, name) for event in result.events for name, holds in event.attributes.items() if holds})


def by_share(event: Target) -> Group:
    return _bin(100 * event.share, PERCENTS, "%")


VIDEO_GROUPINGS: dict[str, Callable[[VideoResult], list[Group]]] = {
    "event_count": by_event_count,
    "duration": by_duration,
    "attribute": by_attribute,
}


def _bin(value: float, edges: Sequence[int], unit: str) -> Group:
    index = bisect_right(edges, round(value, 6))
    if index == 0:
        return index, f"under {edges[0]}{unit}"
    return index, f"{edges[-1]}{unit} or more" if index == len(edges) else f"{edges[index - 1]}–{edges[index]}{unit}"
