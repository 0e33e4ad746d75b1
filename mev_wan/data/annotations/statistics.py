"""The figures that MEV's paper gives of its data, for any dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mev_wan.data.annotations.formats.entries import stated_length
from mev_wan.data.annotations.labels import labels_of
from mev_wan.data.annotations.takes import PROMPT_KEYS, Take
from mev_wan.files.atomic import atomic_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass
class Measurements:
    """A value for each video or event. `summary` condenses them, and `draw` plots them."""

    video_seconds: list[float] = field(default_factory=list)
    event_seconds: list[float] = field(default_factory=list)
    events_per_video: list[int] = field(default_factory=list)
    caption_words: dict[str, list[int]] = field(default_factory=lambda: {name: [] for name in ("event", *PROMPT_KEYS)})
    with_overlaps: int = 0
    with_gaps: int = 0
    camera_labels: Counter[str] = field(default_factory=Counter)
    flags: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    scores: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))  # (video, score)

    def summary(self) -> dict[str, Any]:
        return {
            "takes": len(self.video_seconds),
            "events": len(self.event_seconds),
            "hours": sum(self.video_seconds) / 3600,
            "takes_with_overlaps": self.with_overlaps,
            "takes_with_gaps": self.with_gaps,
            "video_seconds": _spread(self.video_seconds),
            "event_seconds": _spread(self.event_seconds),
            "events_per_video": _spread(self.events_per_video),
            "takes_by_event_count": dict(sorted(Counter(self.events_per_video).items())),
            "caption_words": {name: _spread(words) for name, words in self.caption_words.items() if words},
            "camera_labels": dict(self.camera_labels.most_common()),
            "attributes": {
                name: {"events": sum(values), "labelled": len(values), "share": sum(values) / len(values)}
                for name, values in sorted(self.flags.items())
            },
            "scores": {name: _variances(pairs) for name, pairs in sorted(self.scores.items())},
        }


def measure(takes: Sequence[Take]) -> Measurements:
    found = Measurements()
    for video, take in enumerate(takes):
        events = take.timeline.events
        found.video_seconds.append(stated_length(take.fields) or take.timeline.duration)
        found.event_seconds += [event.duration for event in events]
        found.events_per_video.append(len(events))
        found.caption_words["event"] += [len(event.caption.split()) for event in events]
        for name, prompt in take.prompts.items():
            found.caption_words[name] += [len(prompt.split())] if prompt else []
        reached = accumulate((event.end for event in events), max)
        pauses = [event.start - end for event, end in zip(events[1:], reached, strict=False)]
        found.with_overlaps += any(pause < -1e-6 for pause in pauses)
        found.with_gaps += any(pause > 1e-6 for pause in pauses)
        for labels in map(labels_of, take.records):
            if labels.camera:
                found.camera_labels[labels.camera] += 1
            for name, flag in labels.flags.items():
                found.flags[name].append(flag)
            for name, score in labels.scores.items():
                found.scores[name].append((video, score))
    return found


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


MOST_BARS = 15
MOST_BINS = 40


def draw(found: Measurements, title: str) -> "Figure":
    """A panel for each thing that the dataset has."""
    from matplotlib.figure import Figure

    summary = found.summary()
    prompts = {name: words for name, words in found.caption_words.items() if words and name != "event"}
    shares = {name: 100 * attribute["share"] for name, attribute in summary["attributes"].items()}
    panels: list[tuple[str, str, Mapping, Callable[[Axes, Mapping], None]]] = [
        ("Video length", "seconds", {"": found.video_seconds}, partial(_histogram, counted="videos")),
        ("Event length", "seconds", {"": found.event_seconds}, partial(_histogram, counted="events")),
        ("Events in a video", "events", {"": found.events_per_video}, partial(_histogram, counted="videos")),
        ("Event captions", "words", {"": found.caption_words["event"]}, partial(_histogram, counted="events")),
        ("Global captions", "words", prompts, partial(_histogram, counted="videos")),
        ("Camera labels", "events", found.camera_labels, _bars),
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
