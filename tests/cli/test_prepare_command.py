import inspect
import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from mev_wan.data import write_video
from mev_wan.training.cache import sources
from mev_wan.training.cache.manifest import read_manifest
from tests.fixtures import edit_json

SMALL = "--model", "wan", "--out", "c", "--num-frames", 5, "--height", 16, "--width", 16, "--paper"


@pytest.fixture(autouse=True)
def _folder(stock_folder, tmp_path, monkeypatch):
    (tmp_path / "wan").symlink_to(stock_folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def hub(toy_release, tmp_path, monkeypatch):
    """A Hub with one dataset, kept as the real client keeps it: links to blobs. Gives each call's files."""
    names = [path.relative_to(toy_release).as_posix() for path in toy_release.glob("*/*")] + ["samples/videos/a.tar"]
    calls = []

    def snapshot_download(*arguments, **options):
        call = inspect.signature(huggingface_hub.snapshot_download).bind(*arguments, **options).arguments
        if (call["repo_id"], call["repo_type"], call["revision"]) != ("lab/toy", "dataset", "v1"):
            raise LocalEntryNotFoundError("not on this Hub\nat all")
        calls.append(sorted(filter_repo_objects(names, allow_patterns=call["allow_patterns"])))
        for name in calls[-1]:
            if not (link := tmp_path / "snapshot" / name).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(shutil.copy(toy_release / name, tmp_path / f"blob{names.index(name)}"))
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(sources, "snapshot_download", snapshot_download)
    return calls


def test_a_file_a_folder_and_a_hub_dataset_give_one_cache(cli, hub, toy_release, tmp_path):
    annotations, pinned = toy_release / "annotations" / "mev.json", ["lab/toy", "--revision", "v1"]
    manifests = []
    for source in ([annotations, "--videos", toy_release], [annotations], [toy_release], pinned):
        status, printed = cli("prepare", *source, *SMALL)
        assert (status, len(printed.out.splitlines())) == (0, 2)
        manifests.append(read_manifest(tmp_path / "c"))
    assert manifests == manifests[:1] * 4
    assert cli("prepare", *pinned, "--videos", toy_release, *SMALL)[0] == 0
    tables = ["annotations/mev.json"]
    assert hub == [tables, [*tables, "videos/mev-000000.tar"], tables]


def test_the_options_reach_the_cache(cli, toy_release, tmp_path):
    content = json.loads((toy_release / "annotations" / "mev.json").read_text())
    videos = content["videos"]
    good = {"has_animal": True, "is_cooking": False, "camera_motion_label": "pan-left"}
    good |= {"vbench_scores": {"aesthetic_quality": 0.6}}
    faults = [{"has_animal": False}, {"is_cooking": True}, {"camera_motion_label": "static"}]
    faults += [{"vbench_scores": {"aesthetic_quality": 0.4}}, {}, {}]
    for video, fault in zip(videos, faults, strict=True):
        video["global_prompt"]["long_caption"] = "a dark background"
        for event in video["events"]:
            event |= good | fault
    (tmp_path / "a.json").write_text(json.dumps(content))
    (tmp_path / "gone.txt").write_text(videos[4]["uuid"])
    (tmp_path / "split.json").write_text(json.dumps({"videos": {videos[5]["uuid"]: "validation"}}))
    options = (
        "--model wan --out c --paper --sizes 16x16,16x48 --lengths 5,49 --min-events 1 --prompts long --baselines "
        "--attributes has_animal --without-attributes is_cooking --camera pan-left "
        "--min-score aesthetic_quality=0.5 --split split.json --exclude gone.txt"
    )
    status, printed = cli("prepare", "a.json", "--videos", toy_release, *options.split())
    assert status == 0, printed.err
    samples = read_manifest(tmp_path / "c").samples
    assert {(s.take, s.split, *s.prompts) for s in samples} == {(videos[5]["uuid"], "validation", "long")}
    assert {sample.shape for sample in samples} == {(5, 16, 16), (49, 16, 16)}
    assert all(sample.flat_prompt for sample in samples)
    assert " in 49×16×16" in printed.out


BAD_INPUT = {
    "lab/other": "dataset lab/other: no such folder, and the Hub did not supply it (not on this Hub)",
    "lab/mev.json": "lab/mev.json: no such file",
    "toy/videos": "holds no LosslessCut project",
    "a.json": "with --videos",
    "toy --sizes 32": "--sizes takes a list such as 480x832",
    "toy --sizes 32x32,32x33": "width must be a multiple",
    "toy --sizes 32x32 --height 32": "not both",
    "toy --lengths 5,8": "4n+1",
    "toy --lengths 5 --num-frames 5": "not both",
    "toy --prompts brief": "short, middle, long, not 'brief'",
    "toy --max-speedup nan": "positive",
    "toy --max-speedup 0.5": "at least 1",
    "toy --max-events 0": "min_events ≤ max_events",
    "toy --min-score sharpness": "--min-score takes",
    "toy --attributes has_unicorn": "has_unicorn",
    "toy --exclude gone.txt": "gone.txt",
    "toy --split a.json": "a.json: videos",
    "toy --out a.json": "not a folder",
}


@pytest.fixture
def inputs(toy_release, tmp_path):
    (tmp_path / "toy").symlink_to(toy_release)
    shutil.copy(toy_release / "annotations" / "mev.json", tmp_path / "a.json")


@pytest.mark.parametrize(("words", "cause"), BAD_INPUT.items())
def test_bad_input_gets_one_message_and_no_cache(cli, inputs, tmp_path, words, cause):
    status, printed = cli("prepare", "--model", "wan", "--out", "c", *words.split())
    assert (status, len(printed.err.splitlines())) == (1, 1)
    assert cause in printed.err
    assert not (tmp_path / "c").exists()


def test_bad_input_is_refused_before_torch_is_imported(inputs):
    script = """
import sys
from mev_wan.cli import main

for words in sys.argv[1:]:
    assert main(["prepare", "--model", "wan", "--out", "c", *words.split()]) == 1
assert "torch" not in sys.modules
"""
    local = [words for words in BAD_INPUT if words != "lab/other"]
    subprocess.run([sys.executable, "-c", script, *local], check=True, timeout=120)


def test_own_footage_from_losslesscut_or_a_spreadsheet(cli, tmp_path):
    for card in ("a", "b"):
        write_video(tmp_path / "clips" / card / "C1.mp4", np.full((32, 16, 16, 3), ord(card), np.uint8), 16)
        segments = [{"start": 0, "end": 1, "name": "one"}, {"start": 1, "end": 2, "name": "two"}]
        project = {"version": 1, "mediaFileName": "C1.mp4", "cutSegments": segments}
        (tmp_path / "clips" / card / "C1-proj.llc").write_text(json.dumps(project))
    rows = [f"/media/{card}/C1.mp4,{span},it moves" for card in "ab" for span in ("0,16", "16,32")]
    (tmp_path / "sheet.csv").write_text("\n".join(["video,start,end,caption", *rows]))
    (tmp_path / "gone.txt").write_text("C1")
    options = "--videos", "clips", "--model", "wan", "--height", 16, "--width", 16, "--num-frames", 33
    for source in (["clips"], ["sheet.csv", "--time-unit", "16fps"]):
        status, printed = cli("prepare", *source, *options, "--out", "mine")
        assert status == 0
        assert "2 groups from 2 takes\nSpeed-up: 0.97× to 0.97×" in printed.out
    status, printed = cli("prepare", "clips", *options, "--out", "mine", "--exclude", "gone.txt")
    assert status == 1 and "C1 could be a/C1.mp4 or b/C1.mp4" in printed.err


def write_clip(path, frames, text=None):
    write_video(path, np.random.default_rng(frames).integers(0, 256, (frames, 16, 16, 3), dtype=np.uint8), 16)
    if text:
        path.with_suffix(".txt").write_text(text)


OWN = "--model", "wan", "--out", "c", "--height", 16, "--width", 16, "--num-frames", 33


def test_own_clips_keep_their_speed_and_none_is_dropped_in_silence(cli, tmp_path):
    write_clip(tmp_path / "clips/short.mp4", 16, "it sits")
    write_clip(tmp_path / "clips/two.mp4", 32, "events: [{caption: a, duration: 1.5}, {caption: b, duration: 0.5}]")
    write_clip(tmp_path / "clips/long.mp4", 66, "it runs | it stops")
    write_clip(tmp_path / "clips/bare.mp4", 8)
    status, printed = cli("prepare", "clips", *OWN)
    assert status == 0
    assert "bare.mp4: it has no bare.txt beside it" in printed.err
    samples = read_manifest(tmp_path / "c").samples
    assert [(s.take, s.shape[0], len(s.captions)) for s in samples] == [
        *(("long.mp4", 33, events) for events in (1, 2, 1)),  # both halves, and the change between them
        ("short.mp4", 17, 1),
        ("two.mp4", 33, 2),
    ]
    assert [s.speedup for s in samples] == pytest.approx([1, 1, 1, 16 / 17, 32 / 33])
    assert np.allclose(samples[1].spans, [(0, 33 / 32), (33 / 32, 33 / 16)])


def test_a_spreadsheet_finds_its_clips_and_a_cache_keeps_its_way_of_grouping(cli, tmp_path):
    write_clip(tmp_path / "shoot/day 1/a.mp4", 24)
    (tmp_path / "shoot/sheet.csv").write_text("video,start,end,caption\na,0,0.5,x\na,0.5,1,y\na,1,1.5,z")
    for flags, lengths in (([], [25]), (["--paper"], [33] * 3), ([], [33] * 3), (["--no-paper"], [25]), ([], [25])):
        status, printed = cli("prepare", "shoot/sheet.csv", *OWN, *flags)
        assert status == 0
        assert [sample.shape[0] for sample in read_manifest(tmp_path / "c").samples] == lengths
        assert ("--no-paper" in printed.err) == (not flags and len(lengths) == 3)


@pytest.mark.parametrize("config", [{"in_channels": 36}, {"in_channels": 36, "image_dim": 1280}])
def test_an_image_to_video_model_is_refused_before_any_work(cli, stock_folder, toy_release, tmp_path, config):
    shutil.copytree(stock_folder, tmp_path / "i2v", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_json(tmp_path / "i2v/transformer/config.json", **config)
    status, printed = cli("prepare", toy_release, "--model", "i2v", "--out", "c")
    assert status == 1 and "image-to-video" in printed.err
    assert not (tmp_path / "c").exists()
