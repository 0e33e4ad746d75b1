"""Scores pass as current only while their videos and prompts are the ones that were judged."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from mev_wan.evaluation import read_results
from mev_wan.files.atomic import atomic_path
from mev_wan.models.adapters.settings import video_mark
from mev_wan.models.folder import NANO
from mev_wan.toy import pixel_judge
from tests.evaluation.protocol_files import (
    CAPTIONS,
    TIMELINE,
    annotated,
    answer,
    record,
    video_name,
    write_inputs,
    write_json,
)

SHARES = "--annotations", "annotations.json"
AA, BB, CC = (Path("videos", video_name(uuid)) for uuid in ("aa", "bb", "cc"))


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, ["aa", "bb", "cc"])

    def run(out, *words, shares=SHARES):
        return cli("evaluate", "videos", "--records", "records.json", *shares, "--judge", "pixel", "--out", out, *words)

    return run


def document(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def redraw(**changes):
    write_json(Path("records.json"), [record("aa"), record("bb", **changes), record("cc")])


OTHER_PROMPTS = pytest.mark.parametrize(
    ("changes", "shares", "cause"),
    [
        ({"captions": CAPTIONS[::-1]}, SHARES, f"event 1 is '{CAPTIONS[0]}' against '{CAPTIONS[2]}'"),
        ({"captions": CAPTIONS[:2], "event_range": "e1-e3"}, SHARES, "3 events against 2"),
        ({"global_caption": "a ball"}, SHARES, "the global prompt is"),
        ({}, ["--equal-shares"], "event 1 takes 0–17% against 0–33%"),
    ],
)


@OTHER_PROMPTS
@pytest.mark.parametrize("suffix", [".json", ".mp4.json"])
def test_a_video_is_judged_only_on_the_prompt_that_it_was_made_for(evaluate, changes, shares, cause, suffix):
    write_json(BB.with_suffix(suffix), {"timeline": TIMELINE.scaled_to(7).to_dict()})
    assert evaluate("out")[0] == 0
    before = read_results("out")
    redraw(**changes)
    for words in (["--dry-run"], ["--overwrite"]):
        status, printed = evaluate("out", *words, shares=shares)
        assert status == 1 and f"{BB}: " in printed.err and cause in printed.err
    assert read_results("out") == before


def test_spacing_rounded_times_and_another_tools_sidecar_are_no_difference(evaluate):
    timeline = TIMELINE.to_dict()
    timeline["events"][0] |= {"caption": " the red ball\nmoves  left", "end": 0.49}
    write_json(AA.with_suffix(".json"), {"timeline": timeline})
    write_json(BB.with_suffix(".json"), {"timeline": [1, 2]})
    assert evaluate("out")[0] == 0


@OTHER_PROMPTS
def test_answers_to_different_questions_are_not_paired(evaluate, cli, changes, shares, cause):
    evaluate("a")
    redraw(**changes)
    assert evaluate("b", shares=shares)[0] == 0
    for command in (["compare"], ["ratings", "sheet"]):
        status, printed = cli(*command, "a", "b", "--out", "new")
        assert status == 1 and "a and b were judged on different prompts" in printed.err and cause in printed.err
    assert not Path("new").exists()


def test_the_official_evaluators_results_are_paired_only_on_equal_shares(evaluate, cli):
    evaluate("ours"), evaluate("same"), evaluate("equal", shares=["--equal-shares"])
    for file in (*Path("same/raw").iterdir(), *Path("equal/raw").iterdir()):
        saved = document(file)
        write_json(file, {key: saved[key] for key in saved.keys() - {"events", "global_caption", "provenance"}})
    assert cli("compare", "ours", "same", "--out", "report")[0] == 0
    assert len(document("report/statistics.json")["differences"]) == 1
    assert "different prompts" in cli("compare", "ours", "equal", "--out", "report")[1].err


def test_methods_with_different_judges_get_no_difference(evaluate, cli, monkeypatch):
    evaluate("a"), evaluate("b")
    monkeypatch.setattr(pixel_judge, "VERSION", "pixel-2")
    evaluate("c")
    assert "not paired" in cli("compare", "a", "b", "c", "--out", "report")[1].err
    assert [(one["method"], one["baseline"]) for one in document("report/statistics.json")["differences"]] == [
        ("b", "a")
    ]


def test_scores_of_a_replaced_video_are_refused_until_it_is_judged_again(evaluate, cli):
    evaluate("out")
    commands = [
        ("score", "out", "--out", "tables"),
        ("compare", "out", "--out", "report"),
        ("ratings", "sheet", "out", "--out", "raters"),
        ("vbench", "layout", "videos", "--results", "out", "--out", "clips"),
    ]
    shutil.copy(AA, BB)
    for words in commands:
        status, printed = cli(*words)
        assert status == 1 and f"{BB}: has changed since `mev-wan evaluate`" in printed.err
        assert not Path(words[-1]).exists()
    evaluate("out")
    AA.write_bytes(AA.read_bytes())  # a new date is no change
    assert [cli(*words)[0] for words in commands] == [0] * 4
    shutil.rmtree("videos")
    assert [cli(*words)[0] for words in commands[:2]] == [0, 0]


def test_ratings_count_only_for_the_videos_and_questions_that_people_saw(evaluate, cli):
    evaluate("a")
    cli("ratings", "sheet", "m=a", "--out", "first")
    with Path("first/sheet.csv").open(encoding="utf-8-sig") as file:
        Path("ann.csv").write_text("item,answer\n" + "".join(f"{row['item']},1\n" for row in csv.DictReader(file)))
    Path("ann.csv").write_text(Path("ann.csv").read_text() + "Rated on a phone,\n")
    agree = "ratings", "agree", "ann.csv", "--key"
    assert cli(*agree, "first.key.json", "--results", "m=a")[0] == 0
    evaluate("b", shares=["--equal-shares"])
    assert "given different prompts" in cli(*agree, "first.key.json", "--results", "m=b")[1].err
    shutil.copy(AA, BB)
    evaluate("c")
    assert "not the one that people rated" in cli(*agree, "first.key.json", "--results", "m=c")[1].err
    cli("ratings", "sheet", "m=c", "--out", "second")
    assert "is it the key of this sheet?" in cli(*agree, "second.key.json")[1].err


def stop_after(count, function):
    calls = iter(range(count))

    def stopping(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return function(*arguments)

    return stopping


@pytest.mark.parametrize(
    ("earlier", "while_saving", "scored"),
    [
        (None, False, 0),
        (None, True, 1),
        ("fewer videos", False, 2),
        ("other shares", False, 0),
        ("other shares", True, 1),
    ],
)
def test_a_stopped_evaluation_leaves_the_rest_missing(evaluate, cli, monkeypatch, earlier, while_saving, scored):
    if earlier == "fewer videos":
        CC.rename("aside.mp4"), evaluate("out"), Path("aside.mp4").rename(CC)
    elif earlier:
        evaluate("out", shares=["--equal-shares"])
    with monkeypatch.context() as patch:
        if while_saving:
            patch.setattr("mev_wan.evaluation.results.write.atomic_path", stop_after(1, atomic_path))
        else:
            patch.setattr(pixel_judge, "answer", stop_after(0, pixel_judge.answer))
        assert evaluate("out")[0] == 130
    for source in filter(Path.exists, map(Path, ("out", "out/raw"))):
        status, printed = cli("score", source, "--out", "tables")
        summary = document("tables/summary_metrics.json")
        assert (status, summary["overall"]["num_videos"], summary["missing"]["num_videos"]) == (1, scored, 3 - scored)
        assert "has not finished" in printed.err
    assert cli("compare", "out", "--out", "report")[0] == 1
    assert evaluate("out")[0] == cli("score", "out", "--out", "tables")[0] == 0


def everywhere(cli, evaluated):
    """What `evaluate`, `score` and `compare` print and write about the results in `out`."""
    printed = [evaluated, cli("score", "out", "--out", "tables"), cli("compare", "out", "--out", "report")]
    assert [status for status, _ in printed] == [0, 0, 0]
    files = "out/summary_metrics.json", "tables/summary_metrics.json", "report/statistics.json", "report/index.html"
    return [output.err for _, output in printed] + [Path(file).read_text(encoding="utf-8") for file in files]


@pytest.mark.parametrize(
    ("reply", "remarked"),
    [
        (answer([True] * 3), True),
        (answer([False] * 3, pairs=[False] * 3, ratings=[1, 2]), True),
        (answer([True] * 3, grounded=[False] * 3), True),
        (answer([True] * 3, grounded=[True, False, True]), False),
    ],
)
def test_a_judge_that_never_varies_is_remarked_on(evaluate, cli, monkeypatch, reply, remarked):
    monkeypatch.setattr(pixel_judge, "answer", lambda *_: reply)
    assert {"never varied" in text for text in everywhere(cli, evaluate("out"))} == {remarked}


def test_prompts_from_an_adapters_training_videos_are_remarked_on(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(NANO / "adapter", "adapter")
    marks = [video_mark(name) for name in ("aa", "b" * 64, "c" * 64)]  # by id, and two renamed copies
    write_json(Path("adapter/adapter.json"), document("adapter/adapter.json") | {"trained_on": marks})
    videos = [annotated("aa"), annotated("bb"), annotated("cc") | {"raw_720p_sha256": "C" * 64}, annotated("dd")]
    write_json(Path("annotations.json"), {"videos": videos})
    split = {"videos": dict.fromkeys(["aa", "bb", "cc", "dd"], "test"), "content": {"bb": ["b" * 64]}}
    write_json(Path("split.json"), split)
    cli("records", "draw", "annotations.json", "--split=split.json", "--out=r.json", "--draws=1", "--prompts=4")

    words = "records", "generate", "r.json", *SHARES, "--model=nano", "--adapter=adapter", "--steps=1", "--out=videos"
    for _ in range(2):  # a rerun makes nothing, and still says so
        status, printed = cli(*words, "--num-frames=9")
        assert status == 0 and "the adapter was trained on (3)" in printed.err and "  record dd_" not in printed.err
    shutil.rmtree("adapter")
    evaluated = cli("evaluate", "videos", "--records=r.json", *SHARES, "--judge=pixel", "--out=out")
    remark = "3 of the 4 videos have prompts from videos that the adapter was trained on"
    assert all(remark in text for text in everywhere(cli, evaluated))
    assert [result.seen_in_training for result in read_results("out")] == [True, True, True, False]
