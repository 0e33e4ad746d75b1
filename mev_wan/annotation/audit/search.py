"""Frame features for the audit, and an exact search for the videos that share a near-identical frame."""

from collections.abc import Mapping, Set
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mev_wan.annotation.stage import pack
from mev_wan.annotation.videos import annotated_span, even_times, fitted_size
from mev_wan.data import Footage, Take
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder
from mev_wan.progress import track

FPS = 1
LONG_SIDE = 448  # pixels
DINO_SIDE = 168  # at its own 224, DINOv2 sees a copy's compression; at 112 it loses crops
GRID, CELL = 12, 4  # the frame is shrunk to GRID×GRID cells of CELL×CELL pixels, which averages noise away
MIN_CONTRAST = 3.0  # grey levels: a cell's standard deviation about its own smooth slope
MIN_DETAIL = 0.15  # of the cells


def audit_encoder(name: str | None = None, device: str | None = None) -> FrameEncoder:
    name = name or DEFAULT_ENCODER
    return FrameEncoder(name, device, DINO_SIDE if name == DEFAULT_ENCODER else None)


def video_features(footage: Footage, take: Take, encoder: FrameEncoder) -> dict[str, Any]:
    """`times` in seconds, and their packed `vectors`. A whole video is covered beyond its events."""
    seconds = footage.seconds(take)
    start, end = annotated_span(take) if seconds is None else (0.0, seconds)
    times = even_times(start, end, (end - start) * FPS)
    frames = footage.stream(take, times, *fitted_size(footage, take, LONG_SIDE))
    detailed = ((time, frame) for time, frame in zip(times, frames, strict=True) if not is_blank(frame))
    kept, vectors = [], []
    while batch := list(islice(detailed, encoder.batch_size)):
        kept += [time for time, _ in batch]
        vectors += pack(encoder(np.stack([frame for _, frame in batch])))
    return {"times": kept, "vectors": vectors}


def is_blank(frame: NDArray[np.uint8]) -> bool:
    """Black, one colour, a gradient or a short title on a plain card. Such frames look alike in any two videos."""
    small = Image.fromarray(frame).convert("L").resize((GRID * CELL, GRID * CELL), Image.Resampling.BOX)
    cells = np.asarray(small, np.float32).reshape(GRID, CELL, GRID, CELL).swapaxes(1, 2).reshape(GRID**2, CELL**2)
    plane = np.column_stack([np.ones(CELL**2), *np.divmod(np.arange(CELL**2), CELL)])
    detail = cells - cells @ plane @ np.linalg.pinv(plane)
    return bool((detail.std(axis=1) > MIN_CONTRAST).mean() < MIN_DETAIL)


THRESHOLD = 0.7
NEIGHBOURS = 20  # a logo in a thousand videos would otherwise make half a million pairs
ROWS, COLUMNS = 1024, 2048  # frames in a tile of similarities
VIDEOS = 128  # at most in one tile, since each keeps its best similarity to every frame of the dataset


class Pair(NamedTuple):
    first: str  # the lesser id
    second: str
    similarity: float  # the cosine of the median match, as the best may be only a logo
    frames: tuple[int, int]  # that match's frames, as rows of each video's features
    shared: float  # of the shorter video's frames, the share with a match in the other


def find_pairs(
    features: Mapping[str, NDArray[np.floating]], threshold: float = THRESHOLD, skip: Set[tuple[str, str]] = frozenset()
) -> list[Pair]:
    """The most shared first. `features` holds each video's unit vectors [T,D], and `skip` holds sorted pairs of ids.

    Every frame meets every frame of every other video, a tile at a time. A video is paired with at most NEIGHBOURS
    of those after it, which still links any number of copies together.
    """
    ids = sorted(id for id, vectors in features.items() if len(vectors))
    if len(ids) < 2:
        return []
    frames = np.concatenate([features[id] for id in ids], dtype=np.float32)
    edges = np.cumsum([0, *(len(features[id]) for id in ids)])
    firsts = np.searchsorted(edges, np.arange(0, edges[-1], ROWS), "right") - 1
    blocks = list(pairwise(sorted({*firsts.tolist(), *range(0, len(ids), VIDEOS), len(ids)})))
    pairs = []
    costs = [int(edges[stop] - edges[first]) * int(edges[-1] - edges[first]) for first, stop in blocks]
    with track(blocks, "Searching", total=sum(costs), unit=" pairs", unit_scale=True) as progress:
        for (first, stop), cost in zip(blocks, costs, strict=True):
            nearest = _nearest(frames, edges[first : stop + 1])
            for video, row in enumerate(nearest, first):
                found = (ids[other] for other in _matching(row, edges - edges[first], video, threshold))
                wanted = (other for other in found if (ids[video], other) not in skip)
                pairs += [_compare(ids[video], other, features, threshold) for other in islice(wanted, NEIGHBOURS)]
            progress.update(cost)
    return sorted(pairs, key=lambda pair: (-pair.shared, -pair.similarity, pair.first, pair.second))


def _nearest(frames: NDArray[np.float32], edges: NDArray[np.int64]) -> NDArray[np.float32]:
    """For each video between `edges`, its best match to each frame from the first edge on."""
    later = frames[edges[0] :]
    nearest = np.empty((len(edges) - 1, len(later)), np.float32)
    for column in range(0, len(later), COLUMNS):
        tile = frames[edges[0] : edges[-1]] @ later[column : column + COLUMNS].T
        for row, (start, stop) in zip(nearest, pairwise(edges - edges[0]), strict=True):
            tile[start:stop].max(axis=0, out=row[column : column + COLUMNS])
    return nearest


def _matching(nearest: NDArray[np.float32], edges: NDArray[np.int64], video: int, threshold: float) -> list[int]:
    """The later videos with a match, most matches first: a shared logo must not crowd out a true copy."""
    frames = edges[video + 1] + np.flatnonzero(nearest[edges[video + 1] :] >= threshold)
    others, members = np.unique(np.searchsorted(edges, frames, "right") - 1, return_inverse=True)
    return others[np.argsort(-np.bincount(members, nearest[frames]), kind="stable")].tolist()


def _compare(first: str, second: str, features: Mapping[str, NDArray[np.floating]], threshold: float) -> Pair:
    step = 1 if len(features[first]) <= len(features[second]) else -1
    shorter, longer = (features[id].astype(np.float32) for id in (first, second)[::step])
    cosines = shorter @ longer.T
    best = cosines.max(axis=1)
    matches = max(1, int((best >= threshold).sum()))  # the search found one, though rounding may differ
    frame = int(np.argsort(-best, kind="stable")[matches // 2])
    here, there = (frame, int(cosines[frame].argmax()))[::step]
    return Pair(first, second, min(1.0, float(best[frame])), (here, there), matches / len(best))
