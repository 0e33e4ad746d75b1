"""The segmenter that needs no service: change points in DINOv2 features and motion."""

from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mev_wan.annotation.motion import Flow, Step
from mev_wan.annotation.segmenting.boundaries import overlapping_chunks, stitch
from mev_wan.annotation.segmenting.prompted import FPS
from mev_wan.data.video.media import Media
from mev_wan.data.video.read import frames_at
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder
from mev_wan.extras import require
from mev_wan.timeline.frames import check_positive

VERSION = 1  # of the method: saved proposals are reused only while it stays
SIDE = 112  # pixels; a quarter of the encoder's usual work
WINDOW = 120.0  # seconds; the search is quadratic in a stretch that has no change
MIN_STEPS = 3
MOTION_WEIGHT = 0.5
SLOW = 0.05  # frames' widths a second, below which a direction counts for little
LEAST_PENALTY, NOISE_PENALTY = 0.6, 5.0


class EmbeddedSegmenter:
    """`penalty` scales the cost of adding a boundary: above 1 there are fewer events, and below it more."""

    def __init__(self, encoder: str = DEFAULT_ENCODER, device: str | None = None, penalty: float = 1.0) -> None:
        check_positive(penalty=penalty)
        self.name, self._penalty = f"change points in {encoder}", penalty
        self.encoder = FrameEncoder(encoder, device, SIDE)

    def settings(self) -> dict[str, Any]:
        files = {} if self.encoder.version in self.name else {"encoder": self.encoder.version}  # of a local folder
        return {"version": VERSION, "penalty": self._penalty} | files

    def load(self) -> None:
        require("ruptures", "annotate"), require("cv2", "annotate")
        self.encoder.load()

    def boundaries(self, media: Media) -> list[float]:
        features, motions = self._describe(media)
        spans = overlapping_chunks(len(motions), WINDOW * FPS)
        found = []
        for first, last in ((int(start), int(end)) for start, end in spans):
            steps = change_points(features[first : last + 1], motions[first:last], self._penalty)
            found.append([(first + step + 0.5) / FPS for step in steps])  # step i starts at frame i
        return stitch([(start / FPS, end / FPS) for start, end in spans], found)

    def _describe(self, media: Media) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Features [T,D] of the frames, and motion [T−1,4] between them."""
        cv2, flow, times = require("cv2", "annotate"), Flow(), ((index + 0.5) / FPS for index in count())
        frames = (cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for frame in frames_at(media, times))
        features, motions = [], []
        while batch := list(islice(frames, self.encoder.batch_size)):
            features.append(self.encoder(np.stack(batch)))
            motions += [_direction(step) for frame in batch if (step := flow(frame))]
        return np.concatenate(features), np.array(motions, np.float32).reshape(-1, 4)


def change_points(features: NDArray[np.float32], motions: NDArray[np.float32], penalty: float = 1.0) -> list[int]:
    """The steps at which the mean of appearance and motion shifts, by PELT on squared error.

    The penalty for a shift grows with the usual change from frame to frame, so busy footage is not cut to pieces.
    """
    if len(motions) < 2 * MIN_STEPS:
        return []
    signal = np.hstack([(features[:-1] + features[1:]) / 2, MOTION_WEIGHT * motions]).astype(np.float64)
    noise = float(np.median(np.square(np.diff(features, axis=0)).sum(axis=1)))
    search = require("ruptures", "annotate").KernelCPD("linear", min_size=MIN_STEPS).fit(signal)
    return [int(step) for step in search.predict(pen=penalty * max(LEAST_PENALTY, NOISE_PENALTY * noise))[:-1]]


def _direction(step: Step) -> NDArray[np.float32]:
    """How much of what changes moves right, down, left and up: about unit length, or zero when all is still."""
    weights = step.change / (step.change.sum() + 0.1 * step.change.size)
    speeds = np.einsum("hw,hwc->c", weights, np.concatenate([step.flow, -step.flow], axis=-1).clip(0)) * FPS
    return speeds / (np.linalg.norm(speeds) + SLOW)
