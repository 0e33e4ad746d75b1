from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from benchmarks.studies.audit_search import synthetic_features
from mev_wan.annotation.audit import search
from mev_wan.annotation.audit.search import find_pairs, is_blank
from mev_wan.data import read_video
from tests.fixtures import SHARED


def directions(*degrees):
    return np.array([(np.cos(angle), np.sin(angle)) for angle in np.radians(degrees)], np.float32).reshape(-1, 2)


def test_a_pair_worked_by_hand():
    features = {"b": directions(0, 80, 150, 250), "a": directions(180, 100, 50, 0, 310), "blank": directions()}
    (pair,) = find_pairs(features, 0.8)  # b's frames are 0°, 20°, 30° and 60° from their nearest in a
    assert pair == ("a", "b", pytest.approx(np.cos(np.radians(20))), (1, 1), 0.75)
    assert find_pairs(features, 0.8, {("a", "b")}) == find_pairs({"a": features["a"]}) == find_pairs({}) == []


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 12), st.integers(1, 12), st.integers(1, 5))
def test_tiles_of_any_size_find_what_plain_loops_find(lengths, rows, columns, videos):
    rng = np.random.default_rng(rows)
    features = {f"v{number:02d}": directions(*rng.integers(0, 360, length)) for number, length in enumerate(lengths)}
    threshold = np.cos(np.radians(4.5))
    expected = {
        (a, b) for a, b in combinations(features, 2) if any(x @ y > threshold for x in features[a] for y in features[b])
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"ROWS": rows, "COLUMNS": columns, "VIDEOS": videos}.items():
            patch.setattr(search, name, value)
        assert sorted(pair[:2] for pair in find_pairs(features, threshold)) == sorted(expected)


def test_a_common_logo_makes_few_pairs_and_hides_no_copy():
    features, copies = synthetic_features(6000)
    pairs = find_pairs(features)
    assert copies <= {pair[:2] for pair in pairs}
    logos = {f"{number:03d}": directions(0) for number in range(200)}
    logos |= {"000": directions(0, 90, 180), "copy": directions(0, 100, 190)}
    pairs = {pair[:2]: pair for pair in find_pairs(logos)}
    assert len(pairs) <= 201 * search.NEIGHBOURS and {id for pair in pairs for id in pair} == set(logos)
    assert pairs["000", "copy"].frames != (0, 0)


def test_what_any_two_videos_may_share_is_blank():
    black, rng = np.zeros((252, 448, 3), np.uint8), np.random.default_rng(0)
    card = Image.fromarray(black)
    ImageDraw.Draw(card).text((150, 110), "THE END", font_size=32)
    gradient = black + np.linspace(0, 255, 448).astype(np.uint8)[:, None]
    grainy = rng.normal(20, 8, black.shape).clip(0, 255).astype(np.uint8)
    assert all(map(is_blank, [black, black + 255, gradient, grainy, np.asarray(card)]))


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
def test_dark_real_frames_are_not():
    night = read_video(SHARED / "videos" / "sample_android_slow_motion.mp4", 1)
    street = read_video(SHARED / "footage" / "bikes.mp4", 1)[1:]
    assert not any(map(is_blank, [*night, *street]))
