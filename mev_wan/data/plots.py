"""A dataset's statistics as one picture."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mev_wan.data.statistics import Measurements
from mev_wan.files.atomic import atomic_path

MOST_BARS = 15
MOST_BINS = 40


def draw(found: Measurements, title: str) -> Figure:
    """A panel for each thing that the dataset has."""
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
        ("Score variance", "% of each score's variance", summary["scores"], _variances),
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


def save(figure: Figure, path: Path) -> None:
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=110)


def _histogram(axes: Axes, series: Mapping[str, Sequence[float]], counted: str) -> None:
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


def _bars(axes: Axes, values: Mapping[str, float]) -> None:
    largest = sorted(values, key=values.__getitem__)[-MOST_BARS:]
    axes.barh(largest, [values[name] for name in largest], alpha=0.8)
    if len(values) > MOST_BARS:
        axes.set_title(f"{axes.get_title()} ({MOST_BARS} of {len(values)})")


def _variances(axes: Axes, scores: Mapping[str, Mapping[str, float]]) -> None:
    names = list(scores)[:MOST_BARS][::-1]
    parts = np.array([[scores[name][f"variance_{part}_videos"] for name in names] for part in ("within", "between")])
    within, between = 100 * parts / np.maximum(parts.sum(axis=0), 1e-20)
    axes.barh(names, within, label="within videos", alpha=0.8)
    axes.barh(names, between, left=within, label="between", alpha=0.8)
    axes.set_ylim(-0.6, len(names) + 0.2)
    _legend(axes)


def _legend(axes: Axes) -> None:
    axes.legend(frameon=False, ncols=3, loc="upper center", borderaxespad=0, columnspacing=0.8, handlelength=1)
