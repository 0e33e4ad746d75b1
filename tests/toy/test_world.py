import numpy as np
import pytest

from mev_wan import Event, Timeline
from mev_wan.data import Footage, read_annotations
from mev_wan.timeline import pixel_frame_times
from mev_wan.toy import world
from mev_wan.toy.judge import judge, score, track_ball

RED_LEFT, BLUE_UP = "the red ball moves left", "the blue ball moves up"


def take(*events):
    return Timeline(world.PROMPT, [Event(caption, start / 16, end / 16) for caption, start, end in events])


def render(timeline):
    return world.render(timeline, np.random.default_rng(0))


def test_timelines_keep_to_the_worlds_rules_and_held_out_ones_are_never_trained_on():
    rng = np.random.default_rng(0)
    training, held_out = [world.random_timeline(rng) for _ in range(2000)], world.held_out_timelines(128)
    assert {len(timeline.events) for timeline in training} == {1, 2, 3, 4}
    assert {len(timeline.events) for timeline in held_out} == {2, 3, 4}
    assert min(event.duration for timeline in training + held_out for event in timeline.events) == 0.5
    assert not {t.flat_prompt() for t in training} & {t.flat_prompt() for t in held_out}


@pytest.mark.parametrize(("way", "shift", "axis"), [("left", -2, 1), ("right", 2, 1), ("up", -2, 0), ("down", 2, 0)])
def test_the_ball_moves_two_pixels_a_frame_and_wraps(way, shift, axis):
    frames = render(take((f"the green ball moves {way}", 0, 49))).astype(int)
    assert np.abs(np.roll(frames[:-1], shift, axis + 1) - frames[1:]).max() <= 1
    assert tuple(frames.max((0, 1, 2))) == world.COLOURS["green"]


def test_the_judge_reads_every_true_frame():
    timelines = world.held_out_timelines(40)
    result = score([judge(render(timeline), timeline) for timeline in timelines])
    assert (result.right_frames, result.tga) == (1, 1)


def test_the_judge_counts_a_late_event_and_a_missing_one():
    asked = take((RED_LEFT, 0, 20), (BLUE_UP, 20, 49))
    late = judge(render(take((RED_LEFT, 0, 30), (BLUE_UP, 30, 49))), asked)
    assert (sum(late.right), late.grounded) == (39, [True, True])
    missing = judge(render(take((RED_LEFT, 0, 49))), asked)
    assert (sum(missing.right), missing.grounded) == (20, [True, False])


def test_the_judge_sees_no_event_in_a_blank_frozen_noisy_or_doubled_video():
    frames = render(take((RED_LEFT, 0, 49)))
    noise = np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8)
    doubled = np.maximum(frames, np.roll(frames, 16, 1))
    for video in (np.full_like(frames, world.BACKGROUND), frames[[0] * 49], noise, doubled):
        assert set(track_ball(video).captions) == {None}


def test_the_written_dataset_shows_what_its_annotations_say(toy_release):
    footage, times = Footage(toy_release), pixel_frame_times(world.NUM_FRAMES, world.FPS)
    takes = read_annotations(toy_release / "annotations" / "mev.json")
    assert len(takes) == 6
    assert score([judge(footage.read(t, times, 32, 32), t.timeline) for t in takes]).right_frames > 0.99
