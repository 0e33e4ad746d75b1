"""The figures that MEV's paper gives of its data, for any dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mev_wan.data.annotations.formats.entries import stated_length
from mev_wan.data.annotations.labels import labels_of
from mev_wan.data.annotations.takes import PROMPT_KEYS, UNCAPTIONED, Take
from mev_wan.files.atomic import atomic_path
from mev_wan.timeline import Event

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_BARS, MOST_BINS = 15, 40


def summarise(takes: Sequence[Take]) -> dict[str, Any]:
    video_seconds, event_seconds, event_counts, words = _lengths(takes)
    cameras, flags, scores = Counter[str](), defaultdict(list), defaultdict(list)
    for video, take in enumerate(takes):
        for labels in map(labels_of, take.records):
            if labels.camera:
                cameras[labels.camera] += 1
            for name, flag in labels.flags.items():
                flags[name].append(flag)
            for name, score in labels.scores.items():
                scores[name].append((video, score))
    pauses = [_pauses(take.timeline.events) for take in takes]
    return {
        "takes": len(takes),
        "events": len(event_seconds),
        "hours": sum(video_seconds) / 3600,
        "takes_with_overlaps": sum(min(own, default=0) < -1e-6 for own in pauses),
        "takes_with_gaps": sum(max(own, default=0) > 1e-6 for own in pauses),
        "video_seconds": _spread(video_seconds),
        "event_seconds": _spread(event_seconds),
        "events_per_video": _spread(event_counts),
        "takes_by_event_count": dict(sorted(Counter(event_counts).items())),
        "caption_words": {name: _spread(counts) for name, counts in words.items()},
        "camera_labels": dict(cameras.most_common()),
        "attributes": {
            name: {"events": sum(values), "labelled": len(values), "share": sum(values) / len(values)}
            for name, values in sorted(flags.items())
        },
        "scores": {name: _variances(pairs) for name, pairs in sorted(scores.items())},
    }


def _lengths(takes: Sequence[Take]) -> tuple[list[float], list[float], list[int], dict[str, list[int]]]:
    """Each video's seconds, each event's seconds, each video's number of events, and each caption's words by kind."""
    events, prompts = [event for take in takes for event in take.timeline.events], [take.prompts for take in takes]
    words = {"event": [len(event.caption.split()) for event in events if event.caption != UNCAPTIONED]}
    words |= {length: [len(own[length].split()) for own in prompts if own.get(length)] for length in PROMPT_KEYS}
    return (
        [stated_length(take.fields) or take.timeline.duration for take in takes],
        [event.duration for event in events],
        [len(take.timeline.events) for take in takes],
        {kind: counts for kind, counts in words.items() if counts},
    )


def _pauses(events: Sequence[Event]) -> list[float]:
    """Before each event but the first; negative where it overlaps an earlier one."""
    reached = accumulate((event.end for event in events), max)
    return [event.start - end for event, end in zip(events[1:], reached, strict=False)]


def _spread(values: Sequence[float]) -> dict[str, float]:
    quantiles = np.quantile(values, [0, 0.05, 0.5, 0.95, 1]).tolist()
    return {"mean": float(np.mean(values))} | dict(zip(("min", "p5", "median", "p95", "max"), quantiles, strict=True))


def _variances(pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
    """Var(x) = E[Var(x | video)] + Var(E[x | video]), with every event weighing the same."""
    videos, scores = np.array(pairs).T
    _, index, counts = np.unique(videos, return_inverse=True, return_counts=True)
    means = (np.bincount(index, scores) / counts)[index]
    return {
        "events": len(scores),
        "mean": float(scores.mean()),
        "variance_within_videos": float(np.mean((scores - means) ** 2)),
        "variance_between_videos": float(means.var()),
    }


def draw(takes: Sequence[Take], summary: Mapping[str, Any], title: str) -> "Figure":
    """A panel for each thing that the dataset has."""
    from matplotlib.figure import Figure

    video_seconds, event_seconds, event_counts, words = _lengths(takes)
    captions = {"": words.pop("event")} if "event" in words else {}
    shares = {name: 100 * attribute["share"] for name, attribute in summary["attributes"].items()}
    panels: list[tuple[str, str, Mapping, Callable[[Axes, Mapping], None]]] = [
        ("Video length", "seconds", {"": video_seconds}, partial(_histogram, counted="videos")),
        ("Event length", "seconds", {"": event_seconds}, partial(_histogram, counted="events")),
        ("Events in a video", "events", {"": event_counts}, partial(_histogram, counted="videos")),
        ("Event captions", "words", captions, partial(_histogram, counted="events")),
        ("Global captions", "words", words, partial(_histogram, counted="videos")),
        ("Camera labels", "events", summary["camera_labels"], _bars),
        ("Attributes", "% of labelled events", shares, _bars),
        ("Score variance", "% of each score's variance", summary["scores"], _variance_bars),
    ]
    panels = [panel for panel in panels if panel[2]]
    columns = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(4.4 * columns, 7), layout="constrained")
    figure.suptitle(f"{title}: {summary['takes']:,} takes, {summary['events']:,} events", parse_math=False)
    for number, (name, unit, values, plot) in enumerate(panels, 1):
        axes = figure.add_subplot(2, columns, number, title=name, xlabel=unit)
        axes.spines[["top", "right"]].set_visible(False)
        plot(axes, values)
    return figure


def save(figure: "Figure", path: Path) -> None:
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=110)


def _histogram(axes: "Axes", series: Mapping[str, Sequence[float]], counted: str) -> None:
    from matplotlib.ticker import MaxNLocator

    every = np.concatenate(list(series.values()))
    low, most = every.min(), np.quantile(every, 0.995, method="higher")
    high = most if every.max() > 1.5 * most else every.max()  # one outlier must not flatten the rest
    if every.dtype.kind == "i":
        width = math.ceil((high - low + 1) / MOST_BINS)
        edges = np.arange(low, high + width + 1, width) - 0.5
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    else:
        edges = np.linspace(0, high, MOST_BINS + 1)
    for name, values in series.items():
        axes.hist(np.minimum(values, high), edges.tolist(), label=name, alpha=0.8)
    if every.max() > high:
        axes.set_xlabel(f"{axes.get_xlabel()} (the last bar runs to {every.max():.0f})")
    axes.set_ylabel(counted)
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if "" not in series:
        axes.margins(y=0.2)
        _legend(axes)


def _bars(axes: "Axes", values: Mapping[str, float]) -> None:
    largest = sorted(values, key=values.__getitem__)[-MOST_BARS:]
    axes.barh(largest, [values[name] for name in largest], alpha=0.8)
    if len(values) > MOST_BARS:
        axes.set_title(f"{axes.get_title()} ({MOST_BARS} of {len(values)})")


def _variance_bars(axes: "Axes", scores: Mapping[str, Mapping[str, float]]) -> None:
    names = list(scores)[:MOST_BARS][::-1]
    parts = np.array([[scores[name][f"variance_{part}_videos"] for name in names] for part in ("within", "between")])
    within, between = 100 * parts / np.maximum(parts.sum(axis=0), 1e-20)
    axes.barh(names, within, label="within videos", alpha=0.8)
    axes.barh(names, between, left=within, label="between", alpha=0.8)
    axes.set_ylim(-0.6, len(names) + 0.2)
    _legend(axes)


def _legend(axes: "Axes") -> None:
    axes.legend(frameon=False, ncols=3, loc="upper center", borderaxespad=0, columnspacing=0.8, handlelength=1)
