import numpy as np
import pytest

from mev_wan.annotation.captioning.camera import camera_moves, check_label, describe_moves
from mev_wan.data import read_video
from tests.annotation.captioning.scenes import film, texture, with_subject
from tests.fixtures import SHARED


@pytest.mark.parametrize(
    ("label", "moves", "check"),
    [
        ("Truck Left", {"left": 0.3}, "agrees"),
        ("slow_push_in", {"in": 0.1}, "agrees"),
        ("pedestal upward", {"down": 0.3}, "disagrees"),
        ("pan left to right", {"right": 0.3}, "agrees"),
        ("pan left to right", {"left": 0.3}, "disagrees"),
        ("pan to the left from the right", {"left": 0.3}, "agrees"),
        ("pan to the left", {"left": 0.3}, "agrees"),
        ("pan-left and zoom-in", {"left": 0.3, "in": 0.1}, "agrees"),
        ("pan-left and zoom-in", {"left": 0.3}, "disagrees"),
        ("pan-left", {"left": 0.05, "in": 0.6}, "disagrees"),
        ("pan", {"right": 0.3}, "agrees"),
        ("zoom", {"right": 0.3}, "disagrees"),
        ("roll counter-clockwise", {"anticlockwise": 0.3}, "agrees"),
        ("roll-left", {"clockwise": 0.3}, "agrees"),
        ("arc-left", {"right": 0.3}, "agrees"),
        ("tracking", {"up": 0.01}, "disagrees"),
        ("locked-off close-up", {"up": 0.03}, "agrees"),
        ("static", {"up": 0.05}, "disagrees"),
        ("handheld", {"up": 0.05}, "unknown label"),
        ("摇镜头", {"up": 0.05}, "unknown label"),
        ("static", None, "not measured"),
    ],
)
def test_labels_in_any_words(label, moves, check):
    assert check_label(label, moves) == check


def test_moves_are_listed_largest_first():
    assert describe_moves({"in": 0.09, "left": 0.32, "up": 0.01}) == "pan-left 32%, zoom-in 9%"


pytest.importorskip("cv2")

MOVES = {
    "pan-right": ("right", {"right": 0.3}),
    "pan-left": ("left", {"right": -0.3}),
    "tilt-down": ("down", {"down": 0.2}),
    "tilt-up": ("up", {"down": -0.2}),
    "zoom-in": ("in", {"zoom": 0.2}),
    "zoom-out": ("out", {"zoom": -0.2}),
    "roll-clockwise": ("clockwise", {"clockwise": 0.15}),
    "roll-anticlockwise": ("anticlockwise", {"clockwise": -0.15}),
}


@pytest.fixture(scope="module", params=["texture", "bigbuckbunny", "bikes"])
def picture(request):
    if request.param == "texture":
        return texture(0)
    if not SHARED.is_dir():
        pytest.skip("../shared/data is absent")
    return read_video(SHARED / "footage" / f"{request.param}.mp4", 1 / 6)[-1]


@pytest.mark.parametrize("label", MOVES)
def test_each_move_is_measured_and_only_its_label_agrees(picture, label):
    direction, move = MOVES[label]
    moves = camera_moves(film(picture, **move))
    assert moves == pytest.approx(dict.fromkeys(moves, 0) | {direction: abs(*move.values())}, abs=0.015)
    assert [name for name in [*MOVES, "static"] if check_label(name, moves) == "agrees"] == [label]
    assert describe_moves(moves).startswith(label)


@pytest.mark.parametrize("step", [1, 3, 12])
def test_a_moving_subject_is_not_a_moving_camera(picture, step):
    assert describe_moves(camera_moves(with_subject(film(picture), step))) == "static"


def test_a_followed_subject_does_not_hide_the_pan(picture):
    assert camera_moves(with_subject(film(picture, right=0.3), 0))["right"] == pytest.approx(0.3, abs=0.02)


def test_shake_does_not_add_up_but_there_and_back_counts():
    assert describe_moves(camera_moves(film(texture(0), right=0.01, path=[0, 1] * 8))) == "static"
    moves = camera_moves(film(texture(0), right=0.05, path=[0, 1, 2, 3, 2, 1, 0]))
    assert (moves["right"], moves["left"]) == pytest.approx((0.15, 0.15), abs=0.01)


def test_what_cannot_be_followed_is_not_measured():
    blank = np.full((9, 180, 320, 3), 40, np.uint8)
    small_subject = blank.copy()
    small_subject[:, 60:120] = with_subject(blank, 5)[:, 60:120]
    cuts = np.stack([texture(seed, 180, 320) for seed in range(5)])
    for frames in (blank, small_subject, cuts, film(texture(0))[:1], film(texture(0))[:, :8]):
        assert camera_moves(frames) is None
