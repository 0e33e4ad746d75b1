import numpy as np
import pytest

from benchmarks.studies.toy_faults import FAULTS, render_fault
from mev_wan.data import write_video
from mev_wan.evaluation import Judgement, summarise
from mev_wan.timeline import Event, Timeline
from mev_wan.toy import world
from mev_wan.toy.judge import judge, score
from mev_wan.toy.pixel_judge import answer, judge_toy_videos

RED, BLUE, GREEN = "the red ball moves left", "the blue ball moves up", "the green ball moves right"
NOTICED_BY = {"dropped": "eea", "swapped": "eoa", "late": "tga", "jump": "btc"}


def seconds(*captions):
    return Timeline(world.PROMPT, [Event(caption, n, n + 1) for n, caption in enumerate(captions)])


def render(*captions):
    return world.render(seconds(*captions), np.random.default_rng(0))


def judged(frames, *captions):
    return Judgement.from_answer(answer(frames, seconds(*captions)), len(captions))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", (1, 1, 1, 1)),
        ("dropped", (2 / 3, 1 / 3, 2 / 3, (5 + 1) / 10)),
        ("swapped", (1, 2 / 3, 1 / 3, (3 + 1) / 10)),
        ("late", (1, 1, 2 / 3, 1)),
        ("jump", (1, 1, 1, (5 + 2) / 10)),
    ],
)
def test_each_fault_costs_what_the_rule_says(fault, expected):
    frames = render_fault(seconds(RED, BLUE, GREEN), fault, np.random.default_rng(0))
    assert judged(frames, RED, BLUE, GREEN).scores == pytest.approx(expected)


def test_through_mp4_files_each_fault_lowers_the_metric_that_should_notice(tmp_path):
    timelines, means = world.held_out_timelines(8), {}
    for fault in FAULTS:
        videos = [tmp_path / fault / f"{index}.mp4" for index in range(len(timelines))]
        for index, (video, timeline) in enumerate(zip(videos, timelines, strict=True)):
            write_video(video, render_fault(timeline, fault, np.random.default_rng(index)), world.FPS)
        means[fault] = summarise(judge_toy_videos(videos, timelines, tmp_path / fault / "results"))["overall"]
    assert means["none"] == {"num_videos": 8, "eea": 1, "eoa": 1, "tga": 1, "btc": 1}
    for fault, metric in NOTICED_BY.items():
        assert means[fault][metric] < 0.8
    assert means["jump"]["eea"] == means["jump"]["eoa"] == means["late"]["eea"] == means["late"]["eoa"] == 1


def test_a_repeated_caption_needs_a_showing_of_its_own():
    verdicts = judged(render(RED, BLUE, BLUE), RED, BLUE, RED).executed
    assert [verdict.ok for verdict in verdicts] == [True, True, False]
    assert judged(render(RED, BLUE, RED), RED, BLUE, RED).scores == (1, 1, 1, 1)
    assert judged(render(RED, RED, BLUE), RED, RED, BLUE).scores == (1, 1, 1, 1)


def test_the_evidence_agrees_with_itself_and_names_the_events():
    repeated = judged(render(RED, BLUE, BLUE), RED, BLUE, RED)
    assert "counts for event 1, which has the same caption" in repeated.executed[2].evidence
    assert repeated.boundaries[1].evidence == "The video never goes from event 2 to event 3."
    assert repeated.pairs[1, 3].evidence == "Event 3 does not happen."
    absent = judged(render(RED, BLUE), RED, GREEN)
    assert (absent.executed[1].evidence, absent.grounded[1].evidence[:8]) == ("Never seen.", "0 of its")


def test_a_frozen_or_an_empty_video_gets_the_floor():
    frames = render(RED, BLUE)
    for still in (np.broadcast_to(frames[0], frames.shape), np.full_like(frames, world.BACKGROUND)):
        assert judged(still, RED, BLUE).scores == (0, 0, 0, 0.2)


def test_a_ball_that_vanishes_at_a_boundary_breaks_it():
    frames = render(RED, BLUE)
    frames[15:18] = world.BACKGROUND
    assert judged(frames, RED, BLUE).scores == (1, 1, 1, 0.4)


def test_its_grounding_is_the_experiments_tga():
    rng = np.random.default_rng(0)
    for timeline in world.held_out_timelines(10):
        frames = render_fault(timeline, "swapped", rng)
        scores = Judgement.from_answer(answer(frames, timeline), len(timeline.events)).scores
        assert scores.tga == score([judge(frames, timeline)]).tga
