import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks.studies.interval_coverage import coverage
from mev_wan.evaluation.methods import read_methods
from mev_wan.evaluation.ratings.agreement import RatingPair, kappa, spearman
from mev_wan.evaluation.statistics.comparison import compare
from mev_wan.evaluation.statistics.intervals import Bootstrap, Observation
from tests.evaluation.saved_results import save_failure, save_result

QUICK = Bootstrap(resamples=50)


def sample(scores):
    return [Observation(f"p{n:03d}", score) for n, score in enumerate(scores)]


def test_intervals_cover_the_truth_where_resampling_videos_would_not():
    found = coverage(prompts=24, trials=400, resamples=400)
    assert 0.92 <= found["mean"] <= 0.98
    assert 0.92 <= found["difference"] <= 0.98
    assert found["by video"] < 0.88


def test_an_interval_is_students_on_normal_scores():
    scores = np.random.default_rng(0).normal(0.5, 0.1, 20)
    found, expected = Bootstrap().mean(sample(scores)), stats.ttest_1samp(scores, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected, abs=0.003)


def test_more_seeds_or_wordings_of_the_same_scores_do_not_narrow_it():
    once = sample([0, 0.5, 1, 1, 0.25, 0.75])
    again = once * 2 + [one._replace(wording=1) for one in once]
    assert Bootstrap().mean(again).model_dump() == pytest.approx(Bootstrap().mean(once).model_dump())


def test_videos_weigh_equally_and_a_missing_score_is_not_zero():
    found = Bootstrap().mean([Observation(*one) for one in [("a", 1), ("a", 1), ("a", None), ("b", 0.25), ("c", None)]])
    assert found.model_dump() == {"value": 0.75, "low": None, "high": None, "prompts": 2}
    assert Bootstrap().mean(sample([None])).value is None


def test_pairing_finds_a_small_steady_gain_on_the_shared_prompts_alone():
    base = np.linspace(0, 0.9, 20)
    found = Bootstrap().difference(sample([*(base + 0.01), 1.0]), sample(base))
    assert (found.value, found.low, found.high, found.prompts) == pytest.approx((0.01, 0.01, 0.01, 20))
    assert Bootstrap().difference([Observation("a", 1, wording=1)], [Observation("a", 0, wording=5)]).value is None


def test_the_seed_decides_the_interval():
    scores = sample(np.random.default_rng(0).random(30))
    assert Bootstrap(1).mean(scores) == Bootstrap(1).mean(scores) != Bootstrap(2).mean(scores)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.floats(0, 1)), min_size=1, max_size=30))
def test_any_sample_gives_its_mean_whatever_its_order(rows):
    scores = [Observation(*row) for row in rows]
    found = QUICK.mean(scores)
    assert found == QUICK.mean(scores[::-1])
    assert found.value == pytest.approx(np.mean([score for _, score in rows]))
    assert found.low is None or 0 <= found.low <= found.value <= found.high <= 1 + 1e-12


def test_kappa_of_a_table_worked_by_hand():
    table = [(1, 1)] * 20 + [(1, 0)] * 5 + [(0, 1)] * 10 + [(0, 0)] * 15  # 0.7 the same, and 0.5 by chance
    found = kappa([RatingPair(str(n), *cell) for n, cell in enumerate(table)], Bootstrap())
    assert found.value == pytest.approx(0.4)
    assert (found.low, found.high) == pytest.approx((0.4 - 0.255, 0.4 + 0.255), abs=0.03)  # its standard error is 0.127


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=30))
def test_kappa_and_rank_correlation_match_their_definitions(rows):
    pairs, (x, y) = [RatingPair(*row) for row in rows], np.array([row[1:] for row in rows]).T
    by_chance = np.mean([(a - b) ** 2 for a in x for b in y])
    assert kappa(pairs, QUICK).value == (pytest.approx(1 - np.mean((x - y) ** 2) / by_chance) if by_chance else None)
    varies = np.ptp(x) and np.ptp(y)
    assert spearman(pairs, QUICK).value == (pytest.approx(stats.spearmanr(x, y).statistic) if varies else None)


def test_a_comparison_worked_by_hand(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    save_result(a, "x", [True, False], duration=2, attributes={"has_animal": True, "is_cooking": False})
    save_result(a, "y", [True] * 4, duration=6)
    save_result(a, "z", [False, False], duration=2)
    save_result(b, "x", [True, True], captions=False)  # as the official evaluator leaves it
    save_failure(b, "y", 4)
    save_result(b, "w", [True, True], captions=False)
    found = compare(read_methods({"a": a, "b": b}), QUICK)

    assert [(one.judged, one.missing, one.scores["eea"].value) for one in found.methods.values()] == [
        (3, 0, 0.5),
        (2, 1, 1.0),
    ]
    [difference] = found.differences
    assert {name: one.value for name, one in difference.scores.items()} == pytest.approx(
        {"eea": 0.5, "eoa": 1, "tga": 0.5, "btc": 0.8}
    )
    assert difference.left_out == {"b": ["w_e1-e2_v5"], "a": ["y_e1-e4_v5", "z_e1-e2_v5"]}

    def eea(by, method):
        return {group: own[method].scores["eea"].value for group, own in found.breakdowns[by].items()}

    assert eea("event_count", "a") == {"2 events": 0.25, "4 events": 1}
    assert eea("event_count", "b") == {"2 events": 1, "4 events": None}
    assert found.breakdowns["event_count"]["4 events"]["b"].missing == 1
    assert eea("duration", "a") == {"under 5 s": 0.25, "20–40 s": 1}
    assert (eea("attribute", "a"), eea("attribute", "b")) == ({"has_animal": 0.5}, {"has_animal": 1})
    assert eea("event_share", "a") == {"15–30%": 1, "50% or more": 0.25}
