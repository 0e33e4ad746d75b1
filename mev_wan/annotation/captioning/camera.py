"""Whether a camera label, in any words, fits the measured moves."""

from typing import Literal

from mev_wan.annotation.captioning.flow import Moves
from mev_wan.data.labels import snake_case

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
