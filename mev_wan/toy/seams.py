"""Making part of a toy video again: are the new frames right, and does the ball jump where they meet the old ones?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mev_wan.generation.run import sample_frames
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import judge, track_ball
from mev_wan.toy.pixel_judge import JUMP

NEW_FRAMES = {"image": range(1, 49), "video": range(17, 49), "redo": range(17, 33)}
MODES = (*NEW_FRAMES, "event")  # "event" makes the second event again, in another colour
REACH = 4  # frames on each side of a seam; a model often hides a jump a few frames into its own


class Remake(NamedTuple):
    timeline: Timeline
    original: np.ndarray  # uint8 [T,H,W,3]
    frames: np.ndarray  # the same video, with the frames in `new` made again
    new: range


class SeamScore(NamedTuple):
    right_frames: float  # of the whole video
    right_new_frames: float
    jumps: float  # the share of seams with a jump within REACH frames
    original_jumps: float  # the same, at the same places in the originals


def remake_videos(pipe: MEVWanPipeline, timelines: Sequence[Timeline], mode: str) -> list[Remake]:
    """Generate a video for each timeline, then make the frames that `mode` names again, from another seed."""
    originals = dict(sample_frames(pipe, [(t, {"seed": n}) for n, t in enumerate(timelines)], "Originals"))
    edits = [_recolour_second_event(t) if mode == "event" else (t, NEW_FRAMES[mode]) for t in timelines]
    requests = []
    for n, (timeline, new) in enumerate(edits):
        redo = {"video": originals[n], "redo": (new.start / world.FPS, new.stop / world.FPS)}
        given = {"image": {"image": originals[n][0]}, "video": {"video": originals[n][: new.start]}}.get(mode, redo)
        requests.append((timeline, {"seed": len(timelines) + n, **given}))
    made = dict(sample_frames(pipe, requests, "Retakes"))
    return [Remake(timeline, originals[n], made[n], new) for n, (timeline, new) in enumerate(edits)]


def score_seams(remakes: Sequence[Remake]) -> SeamScore:
    right = [np.array(judge(each.frames, each.timeline).right) for each in remakes]
    return SeamScore(
        right_frames=np.concatenate(right).mean(),
        right_new_frames=np.concatenate([own[each.new] for own, each in zip(right, remakes, strict=True)]).mean(),
        jumps=(np.concatenate([largest_moves(each.frames, each.new) for each in remakes]) > JUMP).mean(),
        original_jumps=(np.concatenate([largest_moves(each.original, each.new) for each in remakes]) > JUMP).mean(),
    )


def largest_moves(frames: np.ndarray, new: range) -> list[float]:
    """At each end of `new` that is a seam: the ball's largest move between two frames within REACH of it, in pixels."""
    centres, seams = track_ball(frames).centres, [end for end in (new.start, new.stop) if 0 < end < len(frames)]
    moves = np.linalg.norm(np.diff(centres, axis=0), axis=1)  # move n leads into frame n + 1
    return [float(moves[max(0, seam - 1 - REACH) : seam + REACH].max()) for seam in seams]


def _recolour_second_event(timeline: Timeline) -> tuple[Timeline, range]:
    """It keeps its direction, to end where the next one starts. Its frames are rounded out to whole latent frames."""
    first, second, *rest = timeline.events
    colours = [world.CAPTIONS[event.caption][0] for event in timeline.events]
    colour = min((colour for colour in world.COLOURS if colour != colours[1]), key=colours.count)
    changed = replace(second, caption=second.caption.replace(colours[1], colour))
    start, stop = ((time * world.FPS - 1) / 4 for time in (second.start, second.end))
    return Timeline(timeline.prompt, [first, changed, *rest]), range(4 * math.floor(start) + 1, 4 * math.ceil(stop) + 1)
