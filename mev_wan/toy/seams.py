"""Given frames on the toy world: whether the new frames show their events, and whether the ball jumps at a seam."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mev_wan.generation.run import sample_frames
from mev_wan.models.given import Given
from mev_wan.models.sampling import Request
from mev_wan.models.wan.pipeline import MEVWanPipeline
from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import judge, track_ball
from mev_wan.toy.pixel_judge import JUMP

NEW_FRAMES = {"image": range(1, 49), "video": range(17, 49), "redo": range(17, 33)}


class SeamScore(NamedTuple):
    right_frames: float  # of the whole take
    right_new_frames: float
    jumps: float  # the share of seams with one


def score_seams(pipe: MEVWanPipeline, timelines: Sequence[Timeline], mode: str) -> SeamScore:
    """Each take is drawn exactly, and the model makes its `NEW_FRAMES[mode]` from the others."""
    new, rng, requests = NEW_FRAMES[mode], np.random.default_rng(0), []
    for seed, timeline in enumerate(timelines):
        truth, span = world.render(timeline, rng), (new.start / world.FPS, new.stop / world.FPS)
        given = {
            "image": Given(truth[0]),
            "video": Given(video=truth[: new.start]),
            "redo": Given(video=truth, redo=span),
        }
        requests.append(Request(timeline, pipe.sampling, seed, given[mode]))
    takes = dict(sample_frames(pipe, requests, mode))
    right = np.array([judge(frames, timelines[index]).right for index, frames in takes.items()])
    moves = np.linalg.norm(np.diff([track_ball(frames).centres for frames in takes.values()], axis=1), axis=2)
    seams = [frame - 1 for frame in (new.start, new.stop) if frame < world.NUM_FRAMES]
    return SeamScore(right.mean(), right[:, new].mean(), (moves[:, seams] > JUMP).mean())
