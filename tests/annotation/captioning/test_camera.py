import pytest

from mev_wan.annotation.captioning.camera import check_label, describe_moves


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
