"""VBench-style scores of general quality. They follow VBench's formulas, and are not comparable with its figures.

- `subject_consistency`: the mean over frames t > 0 of (max(0, cos(fₜ, fₜ₋₁)) + max(0, cos(fₜ, f₀)))/2, where f is the
  encoder's summary of the frame. VBench takes f from DINO ViT-B/16; our default is DINOv2-small, on a squared frame.
- `background_consistency`: the same, where f is the mean of the patches along the frame's border. VBench takes CLIP
  B/32's summary of the whole frame.
- `temporal_flickering`: 1 − (mean absolute difference between neighbouring frames)/255, so 1 is steady. VBench
  applies it only to videos that it finds static; here movement lowers it too.
- `motion`: the share of pixels that change between neighbours, once overall brightness and contrast are matched. A
  frozen video gets 1 on the other three and 0 here. VBench's dynamic degree is a yes or no from optical flow.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from mev_wan.errors import InputError
from mev_wan.evaluation.features import FrameEncoder

QUALITY_SCORES = ("subject_consistency", "background_consistency", "temporal_flickering", "motion")
CHANGE = 12  # grey levels; a codec's noise stays under it
MOTION_ROWS = 120  # motion is counted on a grid of about this many rows


def quality_scores(frames: Iterable[NDArray[np.uint8]], encoder: FrameEncoder) -> dict[str, float]:
    """The scores of uint8 frames [H,W,3], from an array or a stream."""
    [scores] = stretch_scores(frames, encoder, [(0, None)])
    if scores is None:
        raise InputError("quality scores need at least two frames")
    return scores


def stretch_scores(
    frames: Iterable[NDArray[np.uint8]], encoder: FrameEncoder, stretches: Sequence[tuple[int, int | None]]
) -> list[dict[str, float] | None]:
    """The scores of each `frames[first:stop]` as a clip of its own, or None where that is under two frames.

    Each frame is encoded once, however the stretches overlap, and only one batch of frames is held at a time.
    """
    firsts = np.array([first for first, _ in stretches])
    stops = np.array([np.inf if stop is None else stop for _, stop in stretches])
    totals, pairs = np.zeros((len(stretches), len(QUALITY_SCORES))), np.zeros(len(stretches), int)
    openings: dict[int, list[NDArray[np.float32]]] = {}
    stream, index, previous = iter(frames), 0, None
    while batch := list(islice(stream, encoder.batch_size)):
        for frame, *vectors in zip(batch, *encoder.features(np.stack(batch)), strict=True):
            if (firsts == index).any():
                openings[index] = vectors
            if previous is not None:
                to_previous, pixel_scores = _similarity(vectors, previous[1]), _pixel_scores(frame, previous[0])
                for stretch in np.flatnonzero((firsts < index) & (index < stops)):
                    consistency = (to_previous + _similarity(vectors, openings[firsts[stretch]])) / 2
                    totals[stretch] += [*consistency, *pixel_scores]
                    pairs[stretch] += 1
            index, previous = index + 1, (frame, vectors)
    return [
        dict(zip(QUALITY_SCORES, (total / count).tolist(), strict=True)) if count else None
        for total, count in zip(totals, pairs, strict=True)
    ]


def _similarity(these: list[NDArray[np.float32]], those: list[NDArray[np.float32]]) -> NDArray[np.float64]:
    return np.clip([float(this @ that) for this, that in zip(these, those, strict=True)], 0, 1)


def _pixel_scores(frame: NDArray[np.uint8], previous: NDArray[np.uint8]) -> tuple[float, float]:
    steadiness = 1 - (np.maximum(frame, previous) - np.minimum(frame, previous)).mean() / 255
    step = max(1, len(frame) // MOTION_ROWS)
    now, before = (picture[::step, ::step].mean(2) for picture in (frame, previous))
    gain = before.std() / now.std() if min(now.std(), before.std()) > 1 else 1.0
    change = (now - now.mean()) * gain - (before - before.mean())
    return float(steadiness), float((abs(change) > CHANGE).mean())
