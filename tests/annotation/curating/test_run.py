import csv
import json
import os
import shutil
from threading import Event

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from mev_wan.annotation.curating.measures import measure
from mev_wan.data import Footage, read_annotations, write_video
from mev_wan.data.video import decoding
from mev_wan.data.video.media import Media
from mev_wan.vlm import Failure
from tests.annotation.scripted import Scripted
from tests.fixtures import SHARED

pytest.importorskip("scenedetect")
SMALL = "--min-side=48", "--min-seconds=1"


def pan(seed=0, blur=1.5, frames=16, step=1):
    """A 64×48 texture that slides by `step` pixels a frame."""
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=(48, 64, 3)), (blur, blur, 0), mode="wrap")
    picture = (128 + 40 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    return np.stack([np.roll(picture, step * index, axis=1) for index in range(frames)])


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    videos = {
        "day 1/good.MP4": pan(),
        "=short.mp4": pan(frames=4),
        "small.mp4": pan()[:, :32],
        "still.mp4": pan(step=0),
        "blurred.mp4": pan(blur=12, step=3),
        "dark.mp4": (pan() * 1.0 - 125).clip(0).astype(np.uint8),
        "bright.mp4": (pan() * 1.0 + 125).clip(0, 255).astype(np.uint8),
        "cut.mp4": np.concatenate([pan(blur=3, frames=10), pan(1, frames=6)]),
    }
    for name, frames in videos.items():
        write_video(folder / name, frames, 8)
    (folder / "broken.mp4").write_bytes((folder / "cut.mp4").read_bytes()[:-300])
    (folder / "._cut.mp4").write_text("a Mac's side file")
    (folder / "day 1" / "cut.mp4").symlink_to(folder / "cut.mp4")
    return folder


def verdicts(out):
    report = json.loads(out.with_suffix(".report.json").read_text())
    return {video["video"]: list(video["reasons"]) for video in report["videos"]}, report


def test_each_fault_has_its_reason_and_each_video_is_decoded_once(footage, tmp_path, cli, monkeypatch):
    decoded, frames = [], decoding._timed_frames

    def counted(media, seeker):
        yield next(rest := frames(media, seeker))  # the first frame alone is also read for the video's key
        decoded.append(media)
        yield from rest

    monkeypatch.setattr(decoding, "_timed_frames", counted)
    status, output = cli("dataset", "curate", footage, "--out", out := tmp_path / "kept.json", *SMALL)
    reasons, report = verdicts(out)
    assert status == 0
    assert reasons == {
        "day 1/good.MP4": [],
        "=short.mp4": ["too short"],
        "small.mp4": ["low resolution"],
        "still.mp4": ["static"],
        "blurred.mp4": ["blurred"],
        "dark.mp4": ["dark"],
        "bright.mp4": ["bright"],
        "cut.mp4": ["cuts"],
        "broken.mp4": ["unreadable"],
    }
    assert [level["videos"] for level in report["funnel"]] == [9, 8, 1]
    assert "cuts (at 1.25 s)" in output.out
    assert "Rejected broken.mp4: unreadable" in output.out
    assert len(decoded) == len(set(decoded)) == 8
    (take,) = read_annotations(out)
    assert Footage(footage).seconds(take) == take.timeline.duration == 2
    with (tmp_path / "kept.report.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["video"] == "'=short.mp4"
    assert (tmp_path / "kept.funnel.png").read_bytes()[1:4] == b"PNG"

    decoded.clear()
    assert cli("dataset", "curate", footage, "--out", out, *SMALL, "--max-cuts=1", "--max-seconds=inf")[0] == 0
    assert verdicts(out)[0]["cut.mp4"] == []
    assert decoded == []

    out.write_text(out.read_text() + "\n")
    assert "was changed" in cli("dataset", "curate", footage, "--out", out)[1].err


def test_motion_is_in_widths_a_second(footage):
    assert measure(Media(footage / "day 1" / "good.MP4")).motion == pytest.approx(8 / 64, rel=0.2)


def test_measuring_stops_when_told(footage):
    (stopping := Event()).set()
    with pytest.raises(KeyboardInterrupt):
        measure(Media(footage / "cut.mp4"), stopping)


def test_triage_over_two_ranks_asks_each_video_once(footage, tmp_path, cli, monkeypatch):
    answers = {"a": "multiple", "b": "single", "c": "unusable", "d": "multiple", "e": None}
    for seed, name in enumerate(answers):
        write_video(tmp_path / "in" / f"{name}.mp4", pan(seed), 8)
    shutil.copy(footage / "still.mp4", tmp_path / "in")
    shutil.copy(footage / "still.mp4", tmp_path / "in" / os.fsdecode(b"\xe9.mp4"))

    def script(question):
        name = question.media.path.stem
        return (
            {"seen": name, "sensitive": name == "d", "status": answers[name]} if answers[name] else Failure("blocked")
        )

    model, out = Scripted(monkeypatch, script), tmp_path / "kept.json"
    words = "dataset", "curate", tmp_path / "in", "--out", out, "--model=any", *SMALL
    assert cli(*words, "--dry-run")[1].out == "5 calls to make\n"
    with monkeypatch.context() as ranks:
        ranks.setenv("WORLD_SIZE", "2")
        for rank in (0, 1):
            assert not out.exists()
            ranks.setenv("RANK", str(rank))
            assert cli(*words)[0] == 0
    reasons, report = verdicts(out)
    assert list(reasons.values()) == [
        ["unreadable"],
        [],
        ["one event"],
        ["unusable"],
        ["sensitive"],
        ["no answer"],
        ["static"],
    ]
    assert [level["videos"] for level in report["funnel"]] == [7, 6, 5, 4, 2, 1]
    assert len(model.asked) == 5

    answers["e"] = "multiple"
    assert cli(*words, "--keep-single")[0] == 0
    takes = read_annotations(out)
    assert ([take.id for take in takes], len(model.asked)) == (["a.mp4", "b.mp4", "e.mp4"], 6)
    assert takes[0].fields["labelled_by"] == {"triage": "model-labelled: scripted"}


@pytest.mark.parametrize(
    ("option", "message"),
    [("--min-motion=nan", "must be 0 or more"), ("--min-seconds=700", "no video could"), ("--threads=1", "no video (")],
)
def test_bad_input_is_refused(tmp_path, cli, option, message):
    status, output = cli("dataset", "curate", tmp_path, "--out", tmp_path / "kept.json", option)
    assert (status, message in output.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("out", [".", "/"])
def test_a_folder_with_no_name_is_refused_as_the_output(footage, tmp_path, cli, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    status, output = cli("dataset", "curate", footage, "--out", out)
    assert (status, "is a folder" in output.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real clips")
def test_the_bunny_is_kept_and_the_cuts_in_bikes_are_found(tmp_path, cli):
    assert cli("dataset", "curate", SHARED / "footage", "--out", out := tmp_path / "kept.json")[0] == 0
    assert [take.id for take in read_annotations(out)] == ["bigbuckbunny.mp4"]
    assert verdicts(out)[1]["videos"][1]["measures"]["cuts"] == pytest.approx([1.2, 3.04, 5.48, 7.48, 9.68], abs=0.1)


def test_a_video_that_is_too_long_is_not_decoded(tmp_path, cli, monkeypatch):
    write_video(tmp_path / "in" / "film.mp4", np.zeros((20, 16, 16, 3), np.uint8), 1)
    monkeypatch.setattr("mev_wan.annotation.curating.run.measure", lambda *_, **__: pytest.fail("decoded"))
    _, output = cli("dataset", "curate", tmp_path / "in", "--out", tmp_path / "out.json", "--max-seconds=10")
    assert "Rejected film.mp4: too long (20 s, over 10)" in output.out
