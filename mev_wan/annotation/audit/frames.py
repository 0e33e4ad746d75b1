"""A video's features for the audit: one frame a second, less the blank ones."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mev_wan.annotation.clips import annotated_span, even_times, fitted_size
from mev_wan.annotation.vectors import pack
from mev_wan.data import Footage, Take
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder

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
