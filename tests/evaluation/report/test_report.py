import json
import re
import shutil

import av
import numpy as np
import pytest

from mev_wan.data import read_video
from mev_wan.evaluation.methods import read_methods
from mev_wan.evaluation.report.cases import line_up
from mev_wan.evaluation.report.verdict import best_method, verdict
from mev_wan.evaluation.statistics.comparison import compare
from tests.evaluation.saved_results import save_failure, save_result, write_clip
from tests.fixtures import SHARED


def videos_of(folder):
    return re.findall(r'<video src="(.*?)"', (folder / "index.html").read_text(encoding="utf-8"))


def test_cases_pair_equal_seeds_and_put_the_worst_first_and_the_unanswered_last(tmp_path):
    for name, seeds in (("a", (1, 2)), ("b", (2, 7))):
        for seed in seeds:
            save_result(tmp_path / name, "p", [True, seed != 2], seed=seed)
    save_failure(tmp_path / "a", "blocked", 2)
    cases = line_up(read_methods({name: tmp_path / name for name in "ab"}))
    assert [[result and result.seed for result in case.results] for case in cases] == [[2, 2], [1, 7], [0, None]]


GOOD, BAD, HALF = [[True, True]] * 8, [[False, False]] * 8, [[True, True], [True, False]] * 4


@pytest.mark.parametrize(
    ("verdicts", "sentence"),
    [
        ({"a": BAD, "b": GOOD}, "b wins: it beats a (events on time +1.00)."),
        (
            {"a": GOOD, "b": BAD, "c": GOOD},
            "a beats b (events on time +1.00), but is not significantly different from c.",
        ),
        ({"a": HALF, "b": HALF[::-1]}, "No clear winner: a is not significantly different from b."),
        ({"a": BAD[:4], "b": GOOD}, "No clear winner: b shares under 5 judged prompts with a."),
        ({"a": HALF}, "a scores 0.75 for events that happen, 0.50 for pairs in the right order, 0.75 for events on"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(tmp_path, verdicts, sentence):
    for name, videos in verdicts.items():
        for number, video in enumerate(videos):
            save_result(tmp_path / name, f"p{number}", video)
    assert verdict(compare(read_methods({name: tmp_path / name for name in verdicts}))).startswith(sentence)


def test_a_trade_off_or_another_judge_gives_no_winner(tmp_path):
    for number in range(8):
        save_result(tmp_path / "a", f"p{number}", [True, True], on_time=[False, False])
        save_result(tmp_path / "b", f"p{number}", [True, False])
    comparison = compare(read_methods({name: tmp_path / name for name in "ab"}))
    mixed = "a has mixed results against b (pairs in the right order +1.00, events on time −0.50)"
    assert verdict(comparison) == f"No clear winner: {mixed}."
    assert [best_method(comparison, score) for score in ("eea", "tga")] == ["a", "b"]
    comparison.differences.clear()  # as `compare` leaves it for different judges
    assert verdict(comparison) == "No clear winner: a had another judge than b."
    assert best_method(comparison, "eea") is None


def test_missing_answers_and_videos_are_listed_and_only_videos_are_copied(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("private")
    save_result(tmp_path / "a", "good", [True, True], write_clip(tmp_path / "good.mp4"))
    save_result(tmp_path / "a", "gone", [True, True], tmp_path / "gone.mp4")
    save_result(tmp_path / "a", "text", [True, True], tmp_path / "notes.txt")
    save_failure(tmp_path / "a", "late", 2, error="timed out")
    status, printed = cli("compare", tmp_path / "a", "--out", tmp_path / "out")
    assert status == 1
    page = (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    for words in ("timed out", "gone.mp4: not found", "notes.txt: corrupt"):
        assert words in printed.err and words in page
    assert str(tmp_path) not in page
    assert [file.read_bytes() for file in (tmp_path / "out" / "media").iterdir()] == [
        (tmp_path / "good.mp4").read_bytes()
    ]
    saved = json.loads((tmp_path / "out" / "statistics.json").read_text())
    assert (saved["format_version"], saved["methods"]["a"]["missing"]) == (1, 1)
    assert saved["methods"]["a"]["scores"]["eea"]["value"] == 1


def test_a_video_that_browsers_refuse_is_converted(cli, tmp_path):
    with av.open(tmp_path / "old.avi", "w") as container:
        stream = container.add_stream("mpeg4", 8, width=33, height=17)
        for shade in range(0, 240, 20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((17, 33, 3), shade, np.uint8), "rgb24")))
        container.mux(stream.encode(None))
    save_result(tmp_path / "a", "p", [True], tmp_path / "old.avi")
    assert cli("compare", tmp_path / "a", "--out", tmp_path / "out")[0] == 0
    copy = tmp_path / "out" / videos_of(tmp_path / "out")[0]
    with av.open(copy) as container:
        assert container.streams.video[0].codec_context.name == "h264"
    assert read_video(copy, 8).mean((1, 2, 3)) == pytest.approx(range(0, 240, 20), abs=4)


def test_a_rerun_replaces_a_report_and_nothing_else(cli, tmp_path):
    out = tmp_path / "out"
    for shade in (0, 100):
        save_result(tmp_path / "a", "p", [True], write_clip(tmp_path / "v.mp4", shade=shade))
        write_clip(out / "media" / "mine.mp4")
        assert cli("compare", f"x={tmp_path / 'a'}", "--out", out)[0] == 0
    assert {f"media/{file.name}" for file in (out / "media").iterdir()} == {*videos_of(out), "media/mine.mp4"}

    (tmp_path / "index.html").write_text("my site")
    status, printed = cli("compare", tmp_path / "a", "--out", tmp_path)
    assert status == 1 and "is not part of an earlier report" in printed.err
    assert (tmp_path / "index.html").read_text() == "my site"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x=a", "x=a"], "the name x is given twice"),
        (["x="], "NAME=PATH"),
        (["x=nowhere"], "nowhere"),
        (["x=~no-such-user/a"], "~no-such-user"),
        (["a", "--seed=-1"], "must not be negative"),
        (["a", "--records=r.json"], "--annotations"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    save_result(tmp_path / "a", "p", [True])
    status, printed = cli("compare", *words, "--out", "out")
    assert status == 1 and message in printed.err and printed.err.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared data")
def test_the_official_example_gets_its_scores_and_its_captions_from_the_records(cli, tmp_path):
    mev = SHARED / "mev"
    shutil.copy(mev / "raw_result.mev_eval.json", tmp_path)
    prompts = "--records", mev / "records.json", "--annotations", mev / "annotations.json"
    assert cli("compare", f"paper={tmp_path}", *prompts, "--out", tmp_path / "out")[0] == 0
    scores = json.loads((tmp_path / "out" / "statistics.json").read_text())["methods"]["paper"]["scores"]
    assert [one["value"] for one in scores.values()] == pytest.approx([0.5, 1 / 6, 0.5, 7 / 15])
    page = (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    assert "The man picks up a receipt" in page and "he does not pick it up" in page
