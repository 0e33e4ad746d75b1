import json
import math
from itertools import pairwise, permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mev_wan import InputError
from mev_wan.annotation.segmenting.boundaries import boundaries, match_times
from mev_wan.annotation.segmenting.metrics import segmentation_metrics


def cut(*edges):
    return list(pairwise(edges))


def scores(*videos):
    metrics = segmentation_metrics()
    for video in videos:
        metrics.update(*video)
    return {name: float(value) for name, value in metrics.compute().items()}


WORKED = cut(0, 2.2, 4, 6.8, 10), cut(0, 2, 6, 10)


def test_a_case_worked_by_hand():
    assert scores(WORKED) == pytest.approx(
        {
            "boundary_precision@0.5s": 1 / 3,  # 2.2 meets 2
            "boundary_recall@0.5s": 1 / 2,
            "boundary_f1@0.5s": 2 / 5,
            "boundary_precision@1s": 2 / 3,  # and 6.8 meets 6
            "boundary_recall@1s": 1,
            "boundary_f1@1s": 4 / 5,
            "segment_f1@0.7": 4 / 7,  # the first and the last
            "matched_tiou": (2 * 2 / 2.2 + 4 * 1.8 / 4 + 4 * 3.2 / 4) / 10,  # 2–6 takes 2.2–4 over 4–6.8's 2/4.8
            "count_error": 1,
            "relative_count_error": 1 / 3,
        }
    )


@pytest.mark.parametrize(
    ("predicted", "reference", "expected"),
    [
        ([], [], [1] * 8 + [0, 0]),
        (cut(0, 4), cut(0, 4), [1] * 8 + [0, 0]),
        ([], cut(0, 2, 4), [0] * 8 + [2, 1]),
        (cut(0, 2, 4), [], [0] * 8 + [2, 2]),
        (cut(0, 4), cut(0, 2, 4), [0] * 7 + [0.25, 1, 0.5]),
        (cut(0, 2, 4), cut(0, 4), [0] * 7 + [0.5, 1, 1]),
    ],
)
def test_empty_cases(predicted, reference, expected):
    assert list(scores((predicted, reference)).values()) == expected


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_no_videos_give_no_scores():
    assert all(map(math.isnan, scores().values()))


def test_counts_are_pooled_and_tolerances_stay_apart():
    found = scores((cut(0, 1, 2), cut(0, 1, 2)), WORKED)
    assert (found["boundary_f1@0.5s"], found["boundary_f1@1s"], found["count_error"]) == (4 / 7, 6 / 7, 0.5)


def test_limits_are_inside_and_bad_spans_are_refused():
    assert scores((torch.tensor(cut(0, 0.6, 3)), torch.tensor(cut(0, 1.1, 3))))["boundary_f1@0.5s"] == 1
    assert scores((cut(0, 0.7), cut(0, 1)))["segment_f1@0.7"] == 1
    with pytest.raises(InputError, match="end after it starts"):
        scores(([(1, 1)], []))


def test_a_small_gap_or_overlap_is_one_boundary_and_a_large_one_two():
    assert boundaries([(5, 6), (0, 1.9), (2.1, 4), (5.8, 6.1), (6.1, 6.2)]) == pytest.approx([2, 4, 5, 5.9, 6.1])


TIMES = st.lists(st.integers(0, 12).map(lambda quarter: quarter / 4), max_size=4)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TIMES, TIMES)
def test_matching_finds_as_many_pairs_as_brute_force(left, right):
    fewer, more = sorted((left, right), key=len)
    most = max(sum(abs(a - b) <= 0.5 for a, b in zip(fewer, order, strict=False)) for order in permutations(more))
    pairs = match_times(left, right, 0.5)
    assert len({row for row, _ in pairs}) == len({column for _, column in pairs}) == len(pairs) == most
    assert all(abs(left[row] - right[column]) <= 0.5 for row, column in pairs)


VIDEOS = [WORKED, (cut(0, 1, 2), cut(0, 1, 2)), ([], cut(0, 3))]


def score_share(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(scores(*VIDEOS[rank::2])))
    torch.distributed.destroy_process_group()


def test_two_ranks_with_unequal_shares_match_one(tmp_path):
    torch.multiprocessing.start_processes(score_share, (tmp_path,), nprocs=2, start_method="fork")
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(scores(*VIDEOS))


def test_compare_lines_up_names_and_adds_uniform_boundaries(tmp_path, cli):
    (tmp_path / "truth.csv").write_text("video,start,end\na,0,1\na,1,6\nb,0,3\nb,3,6\n")
    (tmp_path / "mine.csv").write_text("video,start,end\nA.mp4,0,1.2\nA.mp4,1.2,6\nz.mp4,0,1\n")
    words = "dataset", "compare", tmp_path / "truth.csv", tmp_path / "mine.csv"
    _, output = cli(*words, "--json", "--plot", tmp_path / "events.png")
    f1 = [row["boundary_f1@0.5s"] for row in json.loads(output.out)["scores"].values()]
    assert f1 == pytest.approx([2 / 3, 0.5, 0.5])
    assert "lacks 1 of the reference's" in output.err
    assert "has 1 videos that the reference lacks" in output.err
    assert (tmp_path / "events.png").read_bytes()[1:4] == b"PNG"
    assert "0.667" in cli(*words)[1].out
