from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.studies.audit_search import synthetic_features
from mev_wan.annotation.audit import search
from mev_wan.annotation.audit.search import find_pairs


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
