import numpy as np
import pytest

from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world
from mev_wan.toy.seams import Remake, largest_moves, score_seams

TIMELINE = Timeline(world.PROMPT, [Event("the red ball moves right", 0, world.NUM_FRAMES / world.FPS)])
NEW = range(17, 33)


def drawn(*jumps):
    """The ball moves 2 pixels a frame, round the edges, and 7 into each of these frames."""
    frames = world.render(TIMELINE, np.random.default_rng(0))
    for frame in jumps:
        frames[frame:] = np.roll(frames[frame:], 5, axis=2)
    return frames


@pytest.mark.parametrize(
    ("frame", "moves"),
    [(12, [2, 2]), (13, [7, 2]), (17, [7, 2]), (21, [7, 2]), (22, [2, 2]), (29, [2, 7]), (37, [2, 7]), (38, [2, 2])],
)
def test_a_jump_counts_within_four_frames_of_a_seam(frame, moves):
    assert largest_moves(drawn(frame), NEW) == pytest.approx(moves, abs=0.1)


def test_the_ends_of_a_video_are_not_seams():
    assert largest_moves(drawn(2, 47), range(1, 49)) == pytest.approx([7], abs=0.1)
    assert largest_moves(drawn(2), range(17)) == pytest.approx([2], abs=0.1)


def test_the_originals_are_measured_at_the_same_places():
    score = score_seams(
        [Remake(TIMELINE, drawn(35), drawn(19, 35), NEW), Remake(TIMELINE, drawn(5), drawn(5, 30), NEW)]
    )
    assert score == (1, 1, 0.75, 0.25)
