"""Which event each frame will attend to, drawn from the bias that the model will use. It needs no weights."""

import logging
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mev_wan.data.annotations.statistics import save
from mev_wan.files.stored import open_tensors
from mev_wan.models.adapters.settings import WEIGHTS, find_adapter
from mev_wan.models.sampling import Sampling
from mev_wan.nn import EventCondition
from mev_wan.nn.bindings import make_binding
from mev_wan.timeline import Timeline, latent_frame_times

MOST_LABELS = 40
LABEL_WIDTH = 52  # characters
ROW_INCHES = 0.42
COLOURS = [f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan")]
CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "PingFang SC", "Microsoft YaHei")

logger = logging.getLogger(__name__)


class Attention(NamedTuple):
    timeline: Timeline  # scaled to fill the video
    edges: NDArray[np.float64]  # [F+1], in seconds: what each latent frame holds
    weights: NDArray[np.float32]  # [F,E]: exp(bias), which multiplies the attention to each caption
    shares: NDArray[np.float32]  # [F,E]: a frame's attention if all captions suit it equally; it fades in a gap
    biased: bool


@torch.no_grad()
def frame_attention(
    timeline: Timeline, settings: Sampling, stride: int = 4, binding: str | None = None, adapter: str | None = None
) -> Attention:
    """`binding` names one other than the default. Any weights that it has are read from `adapter`."""
    rerope = make_binding(binding or "default")
    if adapter and (weights := dict(rerope.named_parameters())):
        with open_tensors(find_adapter(adapter)[0] / WEIGHTS) as file:
            rerope.load_state_dict({name: file.get_tensor(f"rerope.{name}") for name in weights}, strict=False)
    timeline = timeline.scaled_to(settings.num_frames / settings.fps)
    times = torch.tensor(latent_frame_times(settings.num_frames, settings.fps, stride), dtype=torch.float32)
    spans = [event.weighted_span for event in timeline.events]
    bound = rerope.bind(EventCondition.from_captions([[torch.ones(1, 1)] * len(spans)], [spans]), times[None])
    bias = bound.bias[0, :, : len(spans)]
    shares = bias.softmax(-1).nan_to_num() * bound.presence[0, :, None]
    edges = np.array([0, *range(1, settings.num_frames + 1, stride)]) / settings.fps
    return Attention(timeline, edges, bias.exp().numpy(), shares.numpy(), rerope.window)


def save_preview(attention: Attention, title: str, path: Path) -> None:
    """Wan reads Chinese too, which matplotlib's own font lacks."""
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(font for font in CHINESE_FONTS if font in installed)]
    with rc_context({"font.family": fonts}), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        save(draw(attention, title), path)
    if any("Glyph" in str(warning.message) for warning in caught):
        logger.warning("%s: no installed font has some of its characters, so they are drawn as boxes", path)


def draw(attention: Attention, title: str) -> Figure:
    """Above, each latent frame's events. Below, a row for each event: its span, and its weight in each frame."""
    timeline, edges = attention.timeline, attention.edges
    rows = ROW_INCHES * min(len(timeline.events), MOST_LABELS)
    figure = Figure(figsize=(12, 2.3 + rows), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[0.9, rows])
    heading = f"{_short(title, 60)}: {edges[-1]:.2f} s, a column for each latent frame"
    figure.suptitle(f"{heading}\n{_short(timeline.prompt, 130)}".strip(), parse_math=False, fontsize=11)
    tops, strips, humps, colours = attention.shares.cumsum(1), [], [], []
    tallest = max(1, attention.weights.max())
    for index, (weights, shares) in enumerate(zip(attention.weights.T, attention.shares.T, strict=True)):
        if len(reached := np.flatnonzero(weights)):
            frames, times = slice(reached[0], reached[-1] + 1), edges[reached[0] : reached[-1] + 2]
            strips.append(_steps(times, tops[frames, index], -shares[frames]))
            humps.append(_steps(times, index + 0.4, -0.8 * weights[frames] / tallest))
            colours.append(COLOURS[index % len(COLOURS)])
    for axes, shapes in ((above, strips), (below, humps)):
        axes.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0), autolim=False)
    above.set(xlim=(0, edges[-1]), ylim=(0, 1), facecolor="0.88")
    above.set_yticks([0.5], ["each frame's events\n(grey: the prompt alone)"], fontsize=9)
    _label_events(below, timeline)
    note = "Outline: the event's span. Height: the weight of its caption."
    if not attention.biased:
        note = "This adapter has no bias: all frames see all captions, and the rotation alone carries the timing."
    below.set_xlabel(f"seconds\n{note}")
    for axes in (above, below):
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        if len(edges) <= 130:  # any more lines would hide the colours
            axes.vlines(edges, *axes.get_ylim(), colors="white", linewidths=0.7, zorder=1.5)
    return figure


def _steps(edges: NDArray[Any], base: NDArray[Any] | float, heights: NDArray[Any]) -> NDArray[Any]:
    """The outline of bars that stand side by side between `edges`."""
    times = edges.repeat(2)[1:-1]
    near, far = (np.c_[times, (base + side * heights).repeat(2)] for side in (0, 1))
    return np.r_[near, far[::-1]]


def _label_events(axes: Axes, timeline: Timeline) -> None:
    events = timeline.events
    boxes = [_steps(np.array([event.start, event.end]), n - 0.4, np.array([0.8])) for n, event in enumerate(events)]
    width = 0.9 if len(events) <= MOST_LABELS else 0.2
    outlines = PolyCollection(boxes, facecolors="none", edgecolors="black", linewidths=width, zorder=2, clip_on=False)
    axes.add_collection(outlines, autolim=False)
    labelled = range(0, len(events), -(-len(events) // MOST_LABELS))
    labels = [
        textwrap.fill(_short(f"{n + 1}. {events[n].caption}", 2 * LABEL_WIDTH - 16), LABEL_WIDTH) for n in labelled
    ]
    axes.set_yticks(labelled, labels, parse_math=False, fontsize=9)
    axes.set_ylim(len(events) - 0.45, -0.55)


def _short(text: str, length: int) -> str:
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    return text if len(text) <= length else f"{text[: length - 1]}…"
