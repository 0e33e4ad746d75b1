import csv
import json
import subprocess
import sys

import pytest

from mev_wan.evaluation import read_results
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.report.cases import line_up
from tests.evaluation.protocol_files import answer, write_json, write_official_result
from tests.fixtures import SHARED

GOOD, POOR = answer([True, True]), answer([True, False], [False, False], [False], [1])


def read_summary(folder):
    return json.loads((folder / "summary_metrics.json").read_text())


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared data")
def test_the_official_example(cli, tmp_path):
    example = SHARED / "mev" / "raw_result.mev_eval.json"
    assert cli("score", example, "--out", tmp_path)[0] == 0
    means = {"num_videos": 1, "eea": 0.5, "eoa": 0.166667, "tga": 0.5, "btc": 0.466667}
    summary = read_summary(tmp_path)
    assert (summary["overall"], summary["by_seed"], summary["by_variant_id"]) == (means, {"100": means}, {"5": means})

    saved = json.loads(example.read_text())
    first = list(saved)[: list(saved).index("video_path") + 1]
    with (tmp_path / "per_video_metrics.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert list(row.items()) == [
        (k, str(v)) for k, v in ({name: saved[name] for name in first} | saved["metrics"]).items()
    ]


def test_scores_come_from_the_answers_grouped_by_seed_and_variant_without_torch(tmp_path):
    write_official_result(tmp_path / "raw", GOOD, seed=1)
    write_official_result(tmp_path / "raw", POOR, seed=1, variant=2)
    write_official_result(tmp_path / "raw", POOR, seed=20)
    script = "import sys; from mev_wan.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "score", tmp_path, "--out", tmp_path], check=True, timeout=60)
    summary = read_summary(tmp_path)
    assert summary["overall"] == {"num_videos": 3, "eea": 0.666667, "eoa": 0.333333, "tga": 0.333333, "btc": 0.466667}
    assert {seed: means["eea"] for seed, means in summary["by_seed"].items()} == {"1": 0.75, "20": 0.5}
    assert {name: means["btc"] for name, means in summary["by_variant_id"].items()} == {"2": 0.2, "5": 0.6}


def test_the_official_failures_are_missing_unless_answered_since(cli, tmp_path):
    write_official_result(tmp_path / "raw", GOOD, uuid="ab")
    failures = [
        {"video_path": f"videos/{uuid}_e1-e2_v05_plain_seed0000.mp4", "uuid": uuid, "seed": 0, "error": "Blocked()"}
        for uuid in ("ab", "cd")
    ]
    write_json(tmp_path / "failures.shard0-of-2.json", failures)
    status, printed = cli("score", tmp_path, "--out", tmp_path)
    assert status == 1 and "cd_e1-e2" in printed.err and "ab_e1-e2" not in printed.err
    assert read_summary(tmp_path)["overall"]["eea"] == 1
    assert [(result.prompt_key, result.failure) for result in read_results(tmp_path)] == [
        ("ab_e1-e2_v5", None),
        ("cd_e1-e2_v5", "Blocked()"),
    ]


def test_with_no_answer_there_is_no_score(cli, tmp_path):
    write_json(tmp_path / "failures.json", [{"video_path": "a.mp4", "uuid": "a", "seed": 0, "error": "timeout"}])
    assert cli("score", tmp_path, "--out", tmp_path)[0] == 1
    assert read_summary(tmp_path)["overall"] == {"num_videos": 0, "eea": None, "eoa": None, "tga": None, "btc": None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gemini_response": None}, "gemini_response"),
        ({"video_path": "a\0.mp4"}, "video_path"),
        ({"event_count": 10**6}, "event_count"),
        ({"format_version": 2}, "cannot read format 2"),
        ({"normalized_duration_assignment": [{"event_id": 1, "start_ratio": 0, "end_ratio": 1}]}, "lists 1"),
    ],
)
def test_a_damaged_result_is_named(cli, tmp_path, changes, cause):
    file = write_official_result(tmp_path, GOOD, **changes)
    status, printed = cli("score", tmp_path, "--out", tmp_path / "out")
    assert status == 1 and file.name in printed.err and cause in printed.err and not (tmp_path / "out").exists()


def test_methods_are_not_mixed(cli, tmp_path):
    assert "holds no *.mev_eval.json" in cli("score", tmp_path, "--out", tmp_path)[1].err
    for method in ("ours", "theirs"):
        write_official_result(tmp_path / method / "raw", GOOD)
    assert "one method's results" in cli("score", tmp_path, "--out", tmp_path)[1].err
    assert "choose another folder" in cli("score", tmp_path / "ours", "--out", tmp_path / "theirs")[1].err


def test_two_results_for_one_prompt_and_seed_both_count_and_both_show(cli, tmp_path, caplog):
    write_official_result(tmp_path, GOOD).rename(tmp_path / "again.mev_eval.json")
    write_official_result(tmp_path, POOR)
    assert cli("score", tmp_path, "--out", tmp_path)[0] == 0 and "both count" in caplog.text
    assert read_summary(tmp_path)["overall"]["eea"] == 0.75
    assert [case.results[0].scores.eea for case in line_up([Method("a", read_results(tmp_path))])] == [0.5, 1]


def test_a_file_of_countless_tiny_values_is_refused_unparsed(cli, tmp_path):
    (tmp_path / "a.mev_eval.json").write_text("[" + "{}," * 2_000_000)
    assert "limit of 4,000,000" in cli("score", tmp_path, "--out", tmp_path)[1].err
