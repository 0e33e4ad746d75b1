"""Measuring the camera's moves from optical flow, and checking a camera label against them."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mev_wan.data.annotations.labels import snake_case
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


Check = Literal["disagrees", "unknown label", "not measured", "agrees"]

MIN_MOVE = 0.04  # in the units of `camera_moves`
MAIN_SHARE = 0.5  # a label must name a move at least this share of the largest

_STILL = {"static", "still", "fixed", "locked", "stationary", "none", "no"}
_MOVING = {"tracking", "track", "follow", "following", "moving", "arc", "orbit", "orbiting"}
_AROUND = {"arc", "orbit", "orbiting"}  # the picture's flow depends on what the camera circles, not on the direction
_DIRECTIONS = {
    "left": "left leftward leftwards",
    "right": "right rightward rightwards",
    "up": "up upward upwards rise rising ascend",
    "down": "down downward downwards descend",
    "in": "in forward forwards push",
    "out": "out back backward backwards pull",
    "clockwise": "clockwise cw",
    "anticlockwise": "anticlockwise counterclockwise ccw",
}
_WORDS = {word: move for move, words in _DIRECTIONS.items() for word in words.split()}
_KINDS = {  # what a label with no direction allows
    "left right": {"pan", "panning", "truck", "trucking"},
    "up down": {"tilt", "tilting", "pedestal", "crane", "boom"},
    "in out": {"zoom", "zooming", "dolly"},
    "clockwise anticlockwise": {"roll", "rolling"},
}
_NAMES = {"left": "pan", "right": "pan", "up": "tilt", "down": "tilt", "in": "zoom", "out": "zoom"}


def check_label(label: str, moves: Moves | None) -> Check:
    """Flow cannot tell a pan from a truck, a tilt from a pedestal or a zoom from a dolly, so either name agrees."""
    if moves is None:
        return "not measured"
    made = _made(moves)
    text = snake_case(label).replace("counter_clock", "anticlock").replace("anti_clock", "anticlock")
    words = text.replace("close_up", "").replace("in_place", "").split("_")
    named = list(dict.fromkeys(_WORDS[word] for word in words if word in _WORDS))
    if {"to", "from"} & set(words):  # "left to right" is one move
        origins = words[words.index("from") + 1 :] if "from" in words else words[: words.index("to")][::-1]
        origin = next((_WORDS[word] for word in origins if word in _WORDS), None)
        named = [move for move in named if move != origin] or named
    main = {move for move, amount in made.items() if amount >= MAIN_SHARE * max(made.values())}
    allowed = {move for moves_, kinds in _KINDS.items() if kinds.intersection(words) for move in moves_.split()}

    if _AROUND.intersection(words):
        fits = bool(made)
    elif "clockwise" in allowed and not {"clockwise", "anticlockwise"}.intersection(named):  # "roll left" is unclear
        fits = bool(main & allowed)
    elif named:
        fits = made.keys() >= set(named) and bool(main.intersection(named))
    elif _STILL.intersection(words):
        fits = not made
    elif allowed or _MOVING.intersection(words):
        fits = bool(main & allowed if allowed else made)
    else:
        return "unknown label"
    return "agrees" if fits else "disagrees"


def describe_moves(moves: Moves | None) -> str:
    """Such as `pan-left 32%, zoom-in 9%`, the largest first."""
    if moves is None:
        return ""
    return ", ".join(f"{_NAMES.get(move, 'roll')}-{move} {size:.0%}" for move, size in _made(moves).items()) or "static"


def _made(moves: Moves) -> Moves:
    return {move: moves[move] for move in sorted(moves, key=lambda move: -moves[move]) if moves[move] >= MIN_MOVE}
