import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from mev_wan import read_timeline
from mev_wan.data import read_video
from mev_wan.models.folder import NANO
from mev_wan.toy.judge import judge
from tests.fixtures import SHARED

TIMELINE = """
prompt: a ball on a dark background
events:
  - {caption: the red ball moves left, start: 0, end: 1}
  - {caption: the blue ball moves up, duration: 2}
"""
REFUSED = """
import json, pathlib, sys
from mev_wan.cli import main
for timeline, options in json.loads(sys.argv[1]):
    pathlib.Path("a.yaml").write_text(timeline)
    assert main(["generate", "a.yaml", "--model", "nano", "--out", "v.mp4", *options]) == 1
    assert "torch" not in sys.modules, (timeline, options)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(TIMELINE)
    return tmp_path


def test_generate_follows_the_timeline_and_a_seed_repeats_in_any_company(cli, folder):
    (folder / "b.yaml").write_text(TIMELINE.replace("red", "green"))
    (folder / "c.yaml").write_text(TIMELINE.replace("duration: 2", "duration: 1"))
    exact = "--model=nano", "--device=cpu"  # a GPU's half precision rounds differently in a batch
    assert cli("generate", "a.yaml", *exact, "--seed", 3, "--out", "one.mp4")[0] == 0
    assert cli("generate", "b.yaml", "c.yaml", "a.yaml", *exact, "--seed", 3, "--out", "many")[0] == 0
    assert cli("generate", "a.yaml", *exact, "--seed", 4, "--out", "other.mp4")[0] == 0
    one = read_video("one.mp4")
    assert judge(one, read_timeline("a.yaml")).grounded == [True, True]
    assert len(one) == 49
    assert len(read_video("many/c.mp4")) == 33
    alike, unlike = (np.abs(read_video(name).astype(int) - one).mean() for name in ("many/a.mp4", "other.mp4"))
    assert alike < 0.5 < unlike


def test_each_way_of_binding_gives_its_own_video(cli):
    for name, options in {"adapter": [], "none": ["--adapter", "none"], "flat": ["--flat"]}.items():
        assert cli("generate", "a.yaml", "--model", "nano", "--steps", 1, "--out", f"{name}.mp4", *options)[0] == 0
    assert len({read_video(f"{name}.mp4").tobytes() for name in ("adapter", "none", "flat")}) == 3


@pytest.mark.parametrize("name", ["nothing", "xformers" if torch.cuda.is_available() else "_native_cudnn"])
def test_an_attention_back_end_that_cannot_run_is_an_error(cli, name, monkeypatch):
    monkeypatch.setattr("diffusers.models.attention_dispatch._CAN_USE_XFORMERS_ATTN", False)
    status, printed = cli("generate", "a.yaml", "--model", "nano", "--out", "v.mp4", "--attention-backend", name)
    assert status == 1
    assert f"attention back end {name}" in printed.err


def test_a_video_is_replaced_only_on_request(cli, folder):
    (folder / "v.mp4").write_text("mine")
    words = "generate", "a.yaml", "--model", "nano", "--steps", 1, "--out", "v.mp4"
    assert cli(*words)[0] == 1
    assert (folder / "v.mp4").read_text() == "mine"
    assert cli(*words, "--overwrite")[0] == 0
    assert len(read_video("v.mp4")) == 49


BAD_INPUT = [
    (("start: 0, end: 1", "start: 2, end: 1"), [], "a.yaml: event 1: the end (1.0 s) must come after"),
    (("end: 1", "end: .nan"), [], "a.yaml: event 1: end"),
    (("the blue ball moves up", '""'), [], "a.yaml: event 2: the caption is empty"),
    ((TIMELINE, "prompt: a ball\nevents: []"), [], "a.yaml: a timeline needs at least one event"),
    (("blue", "purple"), [], "a.yaml: event 2: this model does not know 'purple'"),
    (("duration: 2", "duration: 9000"), ["--adapter", "none"], "a.yaml: num_frames is 144,017"),
    (None, ["--height", "40"], "height must be a multiple of 16"),
    (None, ["--num-frames", "50"], "num_frames must be 4n+1, such as 49 or 53"),
    (None, ["--model", "./no/such/model"], "model ./no/such/model: no such folder"),
    (None, ["--model", "."], "no model_index.json"),
    (None, ["--adapter", "cut"], "adapter.safetensors: truncated"),
    (None, ["--adapter", "nowhere"], "nowhere: not an adapter folder"),
    (None, ["--out", "v.gif"], "must end in .mp4"),
]


def test_bad_input_gets_one_message_before_torch_is_even_loaded(folder):
    os.truncate(shutil.copytree(NANO / "adapter", folder / "cut") / "adapter.safetensors", 100_000)
    runs = [(TIMELINE.replace(*edit) if edit else TIMELINE, options) for edit, options, _ in BAD_INPUT]
    result = subprocess.run([sys.executable, "-c", REFUSED, json.dumps(runs)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (*_, message) in zip(result.stderr.splitlines(), BAD_INPUT, strict=True):
        assert message in line
    assert not (folder / "v.mp4").exists()


@pytest.mark.skipif(not SHARED.is_dir(), reason="the real inputs are absent")
def test_real_footage_goes_from_annotations_to_a_video(cli, folder, stock_folder):
    release = SHARED / "mini_release"
    size = "--height", 16, "--width", 32, "--num-frames", 9, "--paper"
    status, printed = cli(
        "prepare", release / "annotations/mev.json", "--videos", release, "--model", stock_folder, "--out", "c", *size
    )
    assert status == 0
    assert "13 groups from 2 takes" in printed.out
    assert "Speed-up: 5.40× to 17.21×" in printed.out
    assert cli("train", "wan-1.3b", "--cache", "c", "--out", "r", "--trainer.max_steps", 2)[0] == 0
    options = "--adapter", "r/adapter", "--steps", 2, "--out", "v.mp4"
    assert cli("generate", "a.yaml", "--model", stock_folder, *options)[0] == 0
    assert read_video("v.mp4").shape == (49, 16, 32, 3)

    status, printed = cli("generate", "a.yaml", "--model", "nano", *options, "--overwrite")
    assert status == 1
    assert f"made for {stock_folder}" in printed.err


def test_prepare_says_what_it_left_out(cli, folder, toy_release):
    annotations = toy_release / "annotations" / "mev.json"
    status, printed = cli(
        "prepare", annotations, "--videos", toy_release, "--model", "nano", "--out", "c", "--min-events", 4
    )
    skipped = json.loads((folder / "c" / "mev-cache.json").read_text())["skipped"]
    assert status == 0
    assert f"Left out ({len(skipped)})" in printed.err
    assert "fewer than 4 events" in printed.err


def test_the_demo_leaves_a_used_folder_alone(cli, folder):
    status, printed = cli("demo", "--out", folder)
    assert status == 1
    assert "not empty" in printed.err
