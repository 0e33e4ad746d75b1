import hashlib
from pathlib import Path
from threading import Event

import pytest

from mev_wan import InputError
from mev_wan.annotation.stage import Stage
from mev_wan.data.video.media import Media
from tests.fixtures import delay_picture
from tests.vlm.clips import ramp


@pytest.fixture
def run(tmp_path):
    """Gives the results for four files, and the names of those that were worked on."""
    files = {name: tmp_path / name for name in "abcd"}
    for name, path in files.items():
        path.write_text(name * 2)

    def run(settings=None, threads=1):
        stage, worked = Stage(tmp_path / "out.json", "count", settings), []

        def work(path):
            worked.append(path.name)
            if path.read_text() == "stop":
                raise KeyboardInterrupt
            if path.read_text() == "bad":
                raise InputError("is bad")
            return (path.read_text(),)

        return stage.run(files, work, lambda path: stage.file_key(Media(path)), threads), sorted(worked)

    return run


@pytest.mark.parametrize("threads", [1, 3])
def test_only_new_content_or_settings_are_worked_on(run, tmp_path, threads):
    first, worked = run(threads=threads)
    assert (list(first.done.items()), worked) == ([(name, [name * 2]) for name in "abcd"], list("abcd"))
    (tmp_path / "a").write_text("aa")
    assert run() == (first, [])
    (tmp_path / "b").write_text("new")
    assert run()[1] == ["b"]
    assert run({"fps": 2})[1] == list("abcd")


def test_results_keyed_by_bytes_alone_are_reused_unless_the_video_is_now_read_differently(tmp_path):
    plain, stage = ramp(tmp_path / "plain.mp4"), Stage(tmp_path / "out.json", "any")
    files = {"plain": plain, "late": delay_picture(plain, tmp_path / "late.mp4", 0.5)}
    stage.run(files, lambda _: "old", lambda path: [hashlib.sha256(path.read_bytes()).hexdigest()])
    results = stage.run(files, lambda _: "new", lambda path: stage.file_key(Media(path)))
    assert results.done == {"plain": "old", "late": "new"}


def test_an_interrupted_run_resumes_and_a_damaged_result_is_made_again(run, tmp_path):
    (tmp_path / "c").write_text("stop")
    with pytest.raises(KeyboardInterrupt):
        run()
    (tmp_path / "c").write_text("cc")
    assert run()[1] == ["c", "d"]
    for path in (tmp_path / "out.json.work" / "count").rglob("*.json"):
        path.write_text("{")
    assert run()[1] == list("abcd")


def test_bad_items_are_listed_and_tried_again(run, tmp_path):
    (tmp_path / "a").write_text("bad")
    (tmp_path / "b").unlink()
    results, _ = run()
    assert list(results.done) == ["c", "d"]
    assert [skip.place for skip in results.failed] == ["a", "b"]
    assert results.failed[0].reason == "is bad"
    assert run() == (results, ["a"])


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_the_last_rank_to_finish_gets_everything(run, tmp_path, monkeypatch, names):
    (tmp_path / "b").write_text("bad")
    monkeypatch.setenv(names[1], "2")
    monkeypatch.setenv(names[0], "1")
    assert run() == (None, ["b", "d"])
    monkeypatch.setenv(names[0], "0")
    results, worked = run()
    assert (list(results.done), results.failed, worked) == (["a", "c", "d"], [("b", "is bad")], ["a", "c"])


def test_a_changed_or_foreign_file_is_never_replaced(tmp_path):
    out = tmp_path / "out.json"
    for text in ("first", "second"):
        Stage(out, "any").write(out, Path.write_text, text)
    assert out.read_text() == "second"
    out.write_text("corrected")
    with pytest.raises(InputError, match="was changed"):
        Stage(out, "any").write(out, Path.write_text, "third")
    assert out.read_text() == "corrected"


def test_ctrl_c_stops_the_work_in_other_threads(tmp_path):
    stage, begun, stopped = Stage(tmp_path / "out.json", "any"), Event(), []

    def work(name):
        if name == "first":
            begun.wait(10)
        else:
            begun.set()
            stopped.append(stage.stopping.wait(10))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stage.run({name: name for name in ("first", "slow")}, work, str, threads=2)
    assert (stopped, list(tmp_path.iterdir())) == ([True], [])
