import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan.evaluation import Judgement
from mev_wan.evaluation.protocol import scoring
from tests.evaluation.protocol_files import answer


def scores(response, count):
    return Judgement.from_answer(response, count).scores


def test_a_worked_example():
    response = answer([True, True, False], [False, True, False], [True, False, False], [4, 2])
    assert scores(response, 3) == pytest.approx((2 / 3, 1 / 3, 1 / 3, 0.6))


@pytest.mark.parametrize(
    ("value", "counts"),
    [
        (" TRUE ", 1),
        ("yes", 1),
        (1, 1),
        ("1", 1),
        ("executed", 1),
        ("false", 0),
        ("maybe", 0),
        (0, 0),
        (None, 0),
        ([1], 0),
    ],
)
def test_what_counts_as_true(value, counts):
    assert scores(answer([value]), 1).eea == counts


@pytest.mark.parametrize(
    ("rating", "btc"), [(9, 1), (-3, 0.2), ("4", 0.8), (2.5, 0.5), ("good", 0.2), (None, 0.2), (float("nan"), 0.2)]
)
def test_ratings_are_clipped_and_a_malformed_one_is_the_worst(rating, btc):
    assert scores(answer([True, True], ratings=[rating]), 2).btc == btc


def test_only_the_units_asked_for_count_and_each_once():
    response = answer([True] * 5)
    response["event_execution"] += [{"event_id": "1", "executed": False}, {"event_id": 0, "executed": True}]
    response["event_order"]["pairwise_order"] = [{"before_event_id": 2, "after_event_id": 1, "correct": True}]
    assert scores(response, 2) == (0.5, 0, 1, 1)


@pytest.mark.parametrize(("event_id", "counts"), [(1, 1), ("01", 1), (1.0, 0), (1.7, 0), (True, 0), (" 1", 0)])
def test_an_events_id_counts_only_in_digits(event_id, counts, caplog):
    scoring._warn_of_ids.cache_clear()
    assert scores({"event_execution": [{"event_id": event_id, "executed": True}]}, 1).eea == counts
    assert ("plain digits" in caplog.text) != counts


def test_one_event_has_no_pair_and_no_boundary():
    assert scores(answer([True]), 1) == (1, 0, 1, 0)


KEYS = st.sampled_from(
    ["event_id", "executed", "before_event_id", "pairwise_order", "boundary_id", "score", "evidence"]
)
SCALARS = st.none() | st.booleans() | st.integers(0, 6) | st.floats() | st.sampled_from(["1-2", "yes", "\ud800"])
JUNK = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.fixed_dictionaries(dict.fromkeys(answer([True]), JUNK)), st.integers(2, 4))
def test_any_json_scores_within_range(response, count):
    *shares, btc = scores(response, count)
    assert all(0 <= share <= 1 for share in shares) and 0.2 <= btc <= 1
