"""How the camera moves, from the optical flow of points spread over the whole frame."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mev_wan.extras import require

FPS = 12
LONG_SIDE = 320  # pixels
CELL = 24  # pixels. One point a cell, so that a detailed subject cannot outvote a plain background.
MIN_CORNER = 1e-4  # of cornerMinEigenVal; under it a cell is blank, or holds only a straight edge
MIN_AGREEING = 0.25  # of all cells: a subject on a blank background does not fill this many
MIN_MEASURED = 0.7  # of the steps between frames

# The camera's moves along each axis of `_step`. The picture moves the other way.
AXES = (("left", "right"), ("up", "down"), ("in", "out"), ("anticlockwise", "clockwise"))

Moves = dict[str, float]


def camera_moves(frames: Iterable[NDArray[np.uint8]]) -> Moves | None:
    """The farthest that the camera goes in each direction, or None if too little of the picture can be followed.

    Left to down are in widths and heights of the frame, in and out are the logarithm of the zoom, and turns are in
    radians. Shake does not add up, and a move there and back counts for both directions.
    """
    cv2 = require("cv2", "annotate")
    greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    steps = [_step(cv2, before, after) for before, after in pairwise(greys)]
    measured = [step for step in steps if step is not None]
    if not measured or len(measured) < MIN_MEASURED * len(steps):
        return None
    moves = {}
    for path, (forwards, backwards) in zip(np.cumsum([(0, 0, 0, 0), *measured], axis=0).T, AXES, strict=True):
        moves[forwards] = round(float((path - np.minimum.accumulate(path)).max()), 4)
        moves[backwards] = round(float((np.maximum.accumulate(path) - path).max()), 4)
    return moves


def _step(cv2: Any, before: NDArray[np.uint8], after: NDArray[np.uint8]) -> tuple[float, float, float, float] | None:
    """The shift, zoom and turn about the centre that most of the picture follows."""
    height, width = before.shape
    points, cells = _corners(cv2, before)
    needed = max(4, MIN_AGREEING * cells)
    if len(points) < needed:
        return None
    moved, found, _ = cv2.calcOpticalFlowPyrLK(before, after, points, None, winSize=(15, 15))
    back, found_back, _ = cv2.calcOpticalFlowPyrLK(after, before, moved, None, winSize=(15, 15))
    followed = (found & found_back).ravel().astype(bool) & (np.linalg.norm(back - points, axis=1) < 1)
    if followed.sum() < needed:
        return None
    centre = np.array([width - 1, height - 1], np.float32) / 2
    points, moved = points[followed] - centre, moved[followed] - centre
    slack = max(0.3, 0.25 * float(np.median(np.linalg.norm(moved - points, axis=1))))  # parallax grows with speed
    matrix, agreeing = cv2.estimateAffinePartial2D(points, moved, method=cv2.RANSAC, ransacReprojThreshold=slack)
    if matrix is None or agreeing.sum() < needed:
        return None
    (cosine, _, across), (sine, _, down) = matrix
    return across / width, down / height, math.log(math.hypot(cosine, sine)), math.atan2(sine, cosine)


def _corners(cv2: Any, grey: NDArray[np.uint8]) -> tuple[NDArray[np.float32], int]:
    """Each cell's best corner as (x, y), where it has one, and the number of cells."""
    rows, columns = grey.shape[0] // CELL, grey.shape[1] // CELL
    strength = cv2.cornerMinEigenVal(grey, 5)[: rows * CELL, : columns * CELL]
    cells = strength.reshape(rows, CELL, columns, CELL).swapaxes(1, 2).reshape(rows * columns, CELL * CELL)
    (row, column), (y, x) = np.divmod(np.arange(len(cells)), max(columns, 1)), np.divmod(cells.argmax(1), CELL)
    points = np.stack([column * CELL + x, row * CELL + y], axis=1).astype(np.float32)
    return points[cells.max(1) > MIN_CORNER], len(cells)
