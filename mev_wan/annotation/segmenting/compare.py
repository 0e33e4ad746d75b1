"""Segmenters' events beside a reference's and uniform baselines: scored, and drawn."""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from mev_wan.annotation.marks import Span, spans_of
from mev_wan.annotation.segmenting.boundaries import boundaries
from mev_wan.data import Skipped, Take
from mev_wan.data.names import group_by_video
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.events import MAX_EVENTS

Videos = dict[str, list[Span]]
MOST_DRAWN = 8

logger = logging.getLogger(__name__)


def line_up(reference: Sequence[Take], segmenters: Mapping[str, Sequence[Take]]) -> tuple[Videos, dict[str, Videos]]:
    """The reference's events, and each segmenter's in the same videos. It found none in a video that it lacks."""
    wanted, lined_up = {take.id: spans_of(take) for take in reference}, {}
    for name, takes in segmenters.items():
        groups, skipped = group_by_video([("the reference", reference), (name, takes)])
        found = {pair[0].id: spans_of(pair[1]) for pair in groups.values() if len(pair) == 2}
        if not found:
            raise InputError(f"{name}: has none of the reference's videos, such as {reference[0].id}")
        lined_up[name] = {id: found.get(id, []) for id in wanted}
        if missing := len(reference) - len(found):
            skipped.append(Skipped(name, f"lacks {missing:,} of the reference's videos, which count as missed"))
        if extra := len(takes) - len(found):
            skipped.append(Skipped(name, f"has {extra:,} videos that the reference lacks, which are not scored"))
        for note in skipped:
            logger.warning("%s", note)
    mean = fmean(end - start for spans in wanted.values() for start, end in spans)
    for name, length in (("uniform, mean length", mean), ("uniform, true count", None)):
        lined_up[name] = {id: _uniform(spans, length) for id, spans in wanted.items()}
    return wanted, lined_up


def score(reference: Videos, name: str, videos: Videos) -> dict[str, float]:
    from mev_wan.annotation.segmenting.metrics import segmentation_metrics

    metrics = segmentation_metrics()
    for id, spans in track(videos.items(), name, delay=2):
        metrics.update(spans, reference[id])
    return {metric: float(value) for metric, value in metrics.compute().items()}


def draw(reference: Videos, segmenters: Mapping[str, Videos]) -> Figure:
    """The first videos, with a row of events for each segmenter and the reference's boundaries across them."""
    rows, ids = [("reference", reference), *segmenters.items()], list(reference)[:MOST_DRAWN]
    figure = Figure(figsize=(9, len(ids) * (0.7 + 0.25 * len(rows))), layout="constrained")
    for axes, id in zip(figure.subplots(len(ids), squeeze=False)[:, 0], ids, strict=True):
        for row, (_, videos) in enumerate(rows):
            bars = [(start, end - start) for start, end in videos[id]]
            axes.broken_barh(bars, (row - 0.4, 0.8), facecolor=f"C{row}", edgecolor="white", linewidth=2, alpha=0.8)
        axes.vlines(boundaries(reference[id]), -0.5, len(rows) - 0.5, "black", ":", linewidth=1)
        axes.set_yticks(range(len(rows)), [name[-40:] for name, _ in rows], parse_math=False)
        axes.set_title(id, parse_math=False, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("seconds")
    return figure


def _uniform(reference: list[Span], length: float | None) -> list[Span]:
    start, end = reference[0][0], max(end for _, end in reference)
    count = min(max(1, round((end - start) / length)), MAX_EVENTS) if length else len(reference)
    return list(pairwise(np.unique(np.linspace(start, end, count + 1)).tolist()))
