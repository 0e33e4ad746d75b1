"""Toy videos with one planted fault, to check that a judge notices it."""

from itertools import accumulate, pairwise
from typing import Literal, get_args

import numpy as np

from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world

Fault = Literal["none", "dropped", "swapped", "late", "jump"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
LATE_FRAMES = 4  # what is left of a late event
JUMP = (13, 13)  # pixels down and right


def render_fault(timeline: Timeline, fault: Fault, rng: np.random.Generator) -> np.ndarray:
    """`world.render`, with the fault at the last two events: the first runs on, they swap, or the ball jumps."""
    *earlier, first, second = [(event.caption, event.duration) for event in timeline.events]
    left = LATE_FRAMES / world.FPS
    played = {
        "dropped": [(first[0], first[1] + second[1])],
        "swapped": [second, first],
        "late": [(first[0], first[1] + second[1] - left), (second[0], left)],
    }.get(fault, [first, second])
    captions, durations = zip(*earlier, *played, strict=True)
    spans = pairwise([0.0, *accumulate(durations)])
    events = [Event(caption, *span) for caption, span in zip(captions, spans, strict=True)]
    frames = world.render(Timeline(timeline.prompt, events), rng)
    if fault == "jump":
        boundary = round(events[-1].start * world.FPS)
        frames[boundary:] = np.roll(frames[boundary:], JUMP, axis=(1, 2))
    return frames
