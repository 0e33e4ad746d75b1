"""Each route by which a held-out or withdrawn video might reach training, through the commands."""

import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mev_wan.data import write_video
from mev_wan.data.splits import join_copies
from mev_wan.evaluation import place_events, read_records
from mev_wan.evaluation.protocol.records import Record
from mev_wan.files.content import hash_file
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.training.cache.manifest import read_manifest, tensor_path
from mev_wan.training.data import CachedBatches
from mev_wan.training.module import EventFlowMatching

SPLIT = {"a.mp4": "train", "b.mp4": "train", "v.mp4": "validation", "t.mp4": "test"}


class Project:
    def __init__(self, cli):
        self.cli = cli
        for seed, name in enumerate(SPLIT):
            self.film(name[0], seed)
        self.annotate("abvt")
        self.write_split(SPLIT)

    def film(self, name, seed):
        frames = np.random.default_rng(seed).integers(0, 256, (4, 16, 16, 3), dtype=np.uint8)
        write_video(Path(f"clips/{name}.mp4"), frames, 2)

    def annotate(self, names):
        rows = [
            f"{name}.mp4,{n},{n + 1},the ball moves {way}" for name in names for n, way in enumerate(["up", "left"])
        ]
        Path("events.csv").write_text("\n".join(["video,start,end,caption", *rows]))

    def write_split(self, videos, path="s.json"):
        Path(path).write_text(json.dumps({"videos": videos}))

    def run(self, *words, **lists):
        for option, entries in lists.items():
            Path(f"{option}.txt").write_text(entries)
        status, self.printed = self.cli(*words, *(f"--{option}={option}.txt" for option in lists))
        return status

    def prepare(self, *words, status=0, out="c", **lists):
        """Gives the split of each cached video."""
        size = "--height=16", "--width=16", "--num-frames=5"
        command = "prepare", "events.csv", "--videos=clips", "--model=nano", f"--out={out}", "--paper", *size
        assert self.run(*command, *words, **lists) == status, self.printed.err
        return {sample.take[0]: sample.split for sample in read_manifest(Path(out)).samples}

    def split(self, **lists):
        assert self.run("dataset", "split", "events.csv", "--out=s.json", **lists) == 0

    def train(self, *words, status=0):
        """Gives the videos that the run read, for training or validation."""
        seen, load = set(), CachedBatches.__getitem__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                CachedBatches,
                "__getitem__",
                lambda *both: seen.update(s.take[0] for s in both[1].samples) or load(*both),
            )
            settings = "cache=c", "out=run", "trainer.max_steps=1", "trainer.accelerator=cpu", "trainer.logger=false"
            assert self.run("train", "nano", *settings, *words) == status, self.printed.err
        return "".join(sorted(seen))

    def as_first_released(self):
        """The first release's ledger had only `takes`."""
        takes = json.loads(Path("c/ledger.json").read_text())["takes"]
        Path("c/ledger.json").write_text(json.dumps({"format_version": 1, "takes": takes}))


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Project(cli)


CACHED = {"a": "train", "b": "train", "v": "validation"}


def test_a_cache_keeps_to_its_manifest_without_being_told(project, tmp_path, monkeypatch):
    assert project.prepare("--split=s.json") == project.prepare("--baselines") == CACHED
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))  # which then keeps to its own manifest
    shutil.copy("clips/t.mp4", "clips/u.mp4")
    project.annotate("abvu")
    assert project.prepare() == CACHED
    assert json.loads(Path("s.json").read_text())["videos"]["u.mp4"] == "test"
    assert "u.mp4" not in (tmp_path / "project" / "s.json").read_text()


@pytest.mark.parametrize("first_release", [False, True])
def test_without_its_manifest_a_cache_keeps_its_split_and_places_nothing(project, first_release):
    project.prepare("--split=s.json", exclude="b")
    project.as_first_released() if first_release else Path("s.json").unlink()
    project.film("n", 9)
    project.annotate("abvtn")
    for _ in range(2):
        assert project.prepare() == {"a": "train", "v": "validation"}
        assert "take n.mp4: the cache has a split whose manifest is not at hand" in project.printed.err
    project.prepare("--split=misspelt.json")
    videos = json.loads(Path("misspelt.json").read_text())["videos"]
    assert videos.pop("n.mp4") and videos == {"a.mp4": "train", "t.mp4": "test", "v.mp4": "validation"}


@pytest.mark.parametrize("annotated", ["abvtxy", "abxy"])
def test_copies_of_held_out_videos_do_not_train_though_the_manifest_says_so(project, annotated):
    shutil.copy("clips/t.mp4", "clips/x.mp4")
    shutil.copy("clips/v.mp4", "clips/y.mp4")
    project.annotate(annotated)
    project.write_split(SPLIT | {"x.mp4": "train", "y.mp4": "train"})
    assert project.prepare("--split=s.json")["y"] == "validation"
    assert "take x.mp4: a copy of it is in the test split" in project.printed.err
    assert project.train() == "ab"


@pytest.mark.parametrize("options", [[], ["--split=s.json"]])
@pytest.mark.parametrize("first_release", [False, True])
def test_withdrawn_stays_withdrawn_under_any_name_until_restored(project, options, first_release):
    before = project.prepare(*options)
    after = project.prepare(exclude="clips/B.MP4")
    assert before.keys() - after.keys() == {"b"}
    if first_release:
        project.as_first_released()
    assert project.prepare() == after
    Path("clips/b.mp4").rename("clips/r.mp4")
    project.annotate("arvt")
    project.write_split(SPLIT | {"r.mp4": "train"}, "other.json")
    assert "r" not in project.prepare("--split=other.json")
    assert "--restore brings it back" in project.printed.err
    assert project.prepare(restore="r")["r"] == project.prepare()["r"] == "train"


def test_either_command_withdraws_and_restores_for_every_cache_of_the_manifest(project):
    project.prepare("--split=s.json")
    latents = tensor_path(Path("c"), read_manifest(Path("c")).samples[2].latents)
    for _ in range(2):
        project.prepare("--split=s.json", out="d", exclude="v")
        assert "v" not in project.prepare() and not latents.exists()
        project.split(restore="v")
        assert project.prepare() == CACHED
    restored_twice = Path("s.json").read_text()
    project.prepare(exclude="v")
    Path("s.json").write_text(restored_twice)  # a backup does not lift a later withdrawal
    assert "v" not in project.prepare()


def test_an_entry_that_matches_nothing_fails_the_run_after_the_others_are_applied(project):
    project.prepare()
    project.film("unannotated", 9)
    for _ in range(2):
        assert project.prepare(exclude="a\nbb.mp4\nunannotated.mp4", status=1).keys() == set("bvt")
        assert "bb.mp4 matches no id" in project.printed.err and "unannotated.mp4 matches no" in project.printed.err
    shutil.copy("clips/b.mp4", "clips/original.mp4")
    assert project.prepare(exclude="original.mp4").keys() == set("vt")


def test_with_no_split_a_replaced_files_old_bytes_are_withdrawn_alone(project):
    project.prepare()
    old, latents = hash_file(Path("clips/a.mp4")), read_manifest(Path("c")).samples[0].latents
    Path("clips/a.mp4").rename("clips/o.mp4")
    project.film("a", 9)
    assert "a" in project.prepare(exclude=old)
    assert not tensor_path(Path("c"), latents).exists()
    project.annotate("abo")
    assert project.prepare().keys() == set("ab")


def test_train_follows_changes_to_the_manifest_since_prepare(project, caplog):
    project.prepare("--split=s.json")
    assert project.train("validation.every=1", "out=before") == "abv"
    join_copies("s.json", [("a.mp4", "v.mp4")])
    project.split(exclude="b")
    assert project.train("validation.every=1") == "a"
    assert "2 of its videos, such as b.mp4, have been withdrawn or put in another split" in caplog.text
    _, adapter = find_adapter("run/adapter")
    assert [adapter.was_trained_on(hash_file(Path(f"clips/{name}.mp4"))) for name in "abvt"] == [1, 0, 0, 0]
    project.write_split(dict.fromkeys(SPLIT, "test"))
    assert project.train("out=after", status=1) == ""


def test_a_run_does_not_resume_on_a_video_that_was_withdrawn_meanwhile(project, monkeypatch):
    project.prepare("--split=s.json")
    with monkeypatch.context() as patch:
        patch.setattr(EventFlowMatching, "on_after_backward", lambda _: signal.raise_signal(signal.SIGTERM))
        assert project.train("trainer.max_steps=2", status=75) == "ab"
    project.split(exclude="b")
    assert project.train("trainer.max_steps=2", status=1) == ""
    assert "training data's hash" in project.printed.err
    assert project.train("trainer.max_steps=2", "allow_changes=true") == "a"
    assert find_adapter("run/adapter")[1].was_trained_on("b.mp4")


def test_a_split_holds_though_its_prepare_did_not_finish(project, monkeypatch):
    project.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        assert project.prepare("--split=s.json", status=1)["t"] == "train"
    assert project.train() == "ab"


def test_a_sheet_may_name_the_videos_in_another_way(project):
    project.write_split({"clips/A.MP4": "train", "b": "train", "v": "validation", "clips/t": "test"})
    assert project.prepare("--split=s.json") == CACHED
    assert json.loads(Path("s.json").read_text())["videos"].keys() == {"clips/A.MP4", "b", "v", "clips/t"}
    assert project.run("records", "draw", "events.csv", "--split=s.json", "--out=r.json", "--prompts=1") == 0
    assert [record.uuid for record in read_records("r.json")] == ["t.mp4"]
    assert project.train() == "ab"
    adapter, names = find_adapter("run/adapter")[1], ["A", "x/b.MP4", "b.mov", "v"]
    records = [Record(uuid=name, prompt_variant_id=5, event_captions=["x"]) for name in names]
    assert [adapter.was_trained_on(*prompt.sources) for prompt in place_events(records, None)] == [1, 1, 0, 0]
