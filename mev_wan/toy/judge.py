"""The pixel judge: reads the ball's colour and direction in every frame, with no model."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mev_wan.timeline import Timeline, frame_event_indices, pixel_frame_times
from mev_wan.toy import world

GLOW_FLOOR = 0.25  # of the ball's brightness; anything dimmer is background
MIN_FOCUS = 0.6  # mean resultant length of the glow: about 0.85 for one ball, 0 for an even haze
MIN_SPEED = world.SPEED / 4


class Track(NamedTuple):
    """The ball, frame by frame."""

    centres: np.ndarray  # [T,2] as x and y in pixels, running on past the edges
    visible: np.ndarray  # bool [T]: is there exactly one ball?
    captions: list[str | None]  # None where no one ball moves


class Verdict(NamedTuple):
    """What each frame of one video shows, against its timeline."""

    right: list[bool]  # for each frame in an event: does it show that event?
    grounded: list[bool]  # for each event: do most of its frames show it?


class Score(NamedTuple):
    right_frames: float
    tga: float


def track_ball(frames: np.ndarray) -> Track:
    """`frames` is uint8 [T,H,W,3]."""
    palette = np.array(list(world.COLOURS.values())) - world.BACKGROUND
    light = (frames.astype(np.float32) - world.BACKGROUND) / palette.max()
    glow = np.clip(light.max(-1) - GLOW_FLOOR, 0, None)
    mass = glow.sum((1, 2))

    hue = np.einsum("thw,thwc->tc", glow, light)
    colours = (hue @ (palette / np.linalg.norm(palette, axis=1, keepdims=True)).T).argmax(1)

    # The world wraps around, so the centre is a circular mean along each axis.
    sizes = np.array([frames.shape[2], frames.shape[1]])
    profiles = glow.sum(1), glow.sum(2)
    resultants = np.stack([p @ np.exp(2j * np.pi * np.arange(n) / n) for p, n in zip(profiles, sizes, strict=True)], 1)
    angles = np.unwrap(np.angle(resultants), axis=0)
    velocity = np.gradient(angles, axis=0) * sizes / (2 * np.pi)
    speeds = velocity @ np.array(list(world.DIRECTIONS.values())).T

    one_ball = (mass > world.RADIUS**2 / 2) & (np.abs(resultants).min(1) > MIN_FOCUS * mass)
    readable = one_ball & (speeds.max(1) > MIN_SPEED)
    captions = np.reshape(list(world.CAPTIONS), (len(world.COLOURS), len(world.DIRECTIONS)))
    seen = [str(c) if ok else None for c, ok in zip(captions[colours, speeds.argmax(1)], readable, strict=True)]
    return Track(angles * sizes / (2 * np.pi), one_ball, seen)


def judge(frames: np.ndarray, timeline: Timeline) -> Verdict:
    seen = track_ball(frames).captions
    timeline = timeline.scaled_to(len(frames) / world.FPS)
    owners = frame_event_indices(timeline, pixel_frame_times(len(frames), world.FPS)).tolist()
    outcomes = [(n, shown == timeline.events[n].caption) for n, shown in zip(owners, seen, strict=True) if n >= 0]
    tally = Counter(outcomes)
    grounded = [tally[n, True] > tally[n, False] for n in range(len(timeline.events))]
    return Verdict([right for _, right in outcomes], grounded)


def score(verdicts: Sequence[Verdict]) -> Score:
    """Means over videos, which weigh equally as in MEV-Eval."""
    return Score(
        right_frames=float(np.mean([np.mean(verdict.right) for verdict in verdicts])),
        tga=float(np.mean([np.mean(verdict.grounded) for verdict in verdicts])),
    )
