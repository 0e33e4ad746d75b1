"""The files that `generate` leaves, and its options for many videos and small cards."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import save_file

from mev_wan import read_timeline
from mev_wan.models import free_memory, production
from mev_wan.models.folder import NANO
from tests.fixtures import edit_json

LEFT, UP = "the red ball moves left", "the blue ball moves up"
TIMELINE = {"prompt": "a ball", "events": [{"caption": LEFT, "duration": 0.25}, {"caption": UP, "duration": 0.75}]}
QUICK = "--model", "nano", "--steps", 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.json").write_text(json.dumps(TIMELINE))
    lines = [{"prompts": [LEFT, UP], "num_output_frames": count} for count in (3, 3, 9, 3)]
    Path("many.jsonl").write_text("\n".join(map(json.dumps, lines)))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_sidecar_alone_makes_its_video_again(cli):
    layer = "transformer.blocks.0.attn1.to_v"
    save_file(
        {f"{layer}.lora_A.weight": torch.randn(2, 128), f"{layer}.lora_B.weight": torch.randn(128, 2)}, "s.safetensors"
    )
    options = "--seed", 7, "--negative-prompt", "green", "--num-frames", 33, "--width", 48, "--guidance", 2
    more = "--lora", "s.safetensors:0.5", "--preset", "fast", "--adapter", "none", "--vae-tiling"
    assert cli("generate", "a.json", *QUICK, *options, *more, "--out", "first")[0] == 0
    record = json.loads(Path("first/a.json").read_text())
    assert (record["format_version"], record["seed"], record["negative_prompt"]) == (1, 7, "green")
    assert record["loras"] == [{"path": str(Path("s.safetensors").absolute()), "scale": 0.5}]
    assert (record["method"]["preset"], record["method"]["self_attention"]) == ("fast", "windowed")
    assert read_timeline("first/a.json") == read_timeline("a.json")
    assert f"00:00:00.516 --> 00:00:02.062\n{UP}" in Path("first/a.vtt").read_text()  # scaled to 33 frames

    edit_json(Path("first/a.json"), uuid="kept")
    assert cli("generate", "first/a.json", "--out", "again")[0] == 0
    assert contents("again")["a.mp4"] == contents("first")["a.mp4"]
    assert json.loads(Path("again/a.json").read_text()) == record | {"uuid": "kept", "checksum": ANY}
    for change in (["--negative-prompt", ""], ["--lora", "s.safetensors:0"]):
        assert cli("generate", "first/a.json", *change, "--out", "again", "--overwrite")[0] == 0
        assert contents("again")["a.mp4"] != contents("first")["a.mp4"]


def test_the_users_own_files_outlive_overwrite(cli):
    Path("a.vtt").write_text("WEBVTT\n\nmine")
    before = contents(".")
    for seed in (1, 2):
        assert cli("generate", "a.json", *QUICK, "--seed", seed, "--out", ".", "--overwrite")[0] == 0
    assert contents(".").items() >= before.items()
    assert contents(".").keys() - before.keys() == {"a.mp4", "a.mp4.json", "a.mp4.vtt"}
    assert json.loads(Path("a.mp4.json").read_text())["seed"] == 2

    for name, old, new in (("a.mp4.vtt", "red", "rouge"), ("a.mp4.json", '"seed": 2', '"seed": 3')):
        Path(name).write_text(Path(name).read_text().replace(old, new))  # edited, it is the user's too
        assert (
            f"{name} are both your own files" in cli("generate", "a.json", *QUICK, "--out", ".", "--overwrite")[1].err
        )


def test_ranks_make_between_them_what_one_process_makes(cli, monkeypatch):
    words = "generate", "many.jsonl", *QUICK, "--no-batch", "--out"
    assert cli(*words, "alone")[0] == 0
    made = []
    for rank in (0, 1):  # one after the other, so the second meets the first's finished files
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        status, printed = cli(*words, "shared")
        made.append((status, [Path(line).stem[-1] for line in printed.out.split()]))
    assert made == [(0, ["3"]), (0, ["1", "2", "4"])]
    assert contents("shared") == contents("alone")


def test_resume_makes_only_what_an_interrupted_run_left(cli, monkeypatch):
    write_outputs = production.write_outputs

    def stop_in_the_third(job, pieces, sidecar):
        def interrupted():
            yield next(pieces)
            raise KeyboardInterrupt

        write_outputs(job, interrupted() if job.target.stem.endswith("3") else pieces, sidecar)

    words = "generate", "many.jsonl", *QUICK, "--out", "v"
    with monkeypatch.context() as patch:
        patch.setattr(production, "write_outputs", stop_in_the_third)
        assert cli(*words)[0] == 130
    assert {name[:9] for name in contents("v")} == {"many-0001", "many-0002", "many-0004"}
    assert "--resume" in cli(*words)[1].err
    assert "its seed is not" in cli(*words, "--resume", "--seed", 1)[1].err
    assert cli(*words, "--resume")[1].out.split() == [str(Path("v/many-0003.mp4"))]
    assert cli(*words, "--resume")[1] == ("", "4 of 4 videos are already made\n")


def test_a_caption_cut_short_is_reported_by_file_and_event(cli, caplog):
    model = shutil.copytree(NANO, "short", ignore=shutil.ignore_patterns("adapter"))
    edit_json(Path(model, "sampling.json"), sampling={"height": 32, "width": 32, "max_sequence_length": 6})
    Path("b.txt").write_text(f"{LEFT} | {UP} {UP}")
    assert cli("generate", "b.txt", "--model", model, "--steps", 1, "--num-frames", 5, "--out", "v")[0] == 0
    (report,) = [message for message in caplog.messages if "tokens" in message]
    assert report == f"b.txt: event 2 ('{f'{UP} {UP}'[:40]}'…) is cut short: only 6 of its 11 tokens are read"
    assert json.loads(Path("v/b.json").read_text())["cut_short"] == [{"what": "event 2", "tokens": 11, "read": 6}]


def test_a_request_too_large_fails_before_loading_and_its_advice_works(cli, monkeypatch):
    monkeypatch.setattr(free_memory, "free_ram", lambda: 530 << 20)
    words = "generate", "a.json", *QUICK, "--height", 2048, "--width", 4096, "--out", "v.mp4"
    with monkeypatch.context() as patch:
        patch.setattr(production, "load_setup", None)
        status, printed = cli(*words)
    (line,) = printed.err.splitlines()
    assert status == 1
    assert line.startswith("mev-wan: a.json: 17 frames of 2048×4096 need at least")
    assert cli(*words, *line.split("What should fit: ")[1].split())[0] == 0


def test_running_out_of_memory_is_one_message(cli, monkeypatch):
    monkeypatch.setattr(production, "load_setup", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    status, printed = cli("generate", "a.json", *QUICK, "--out", "v.mp4")
    (line,) = printed.err.splitlines()
    assert status == 1
    assert "out of memory, in a run of up to 17 frames of 32×32" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.json"], "give --model"),
        (["a.json", "a.json", *QUICK], "would both be written"),
        (["many.jsonl", *QUICK, "--out", "v.mp4"], "must be a folder"),
        (["many.jsonl", *QUICK, "--switch-frames", "1,2"], "many.jsonl: line 1: 2 prompts need 1"),
        (["a.json", *QUICK, "--negative-prompt", "blurry"], "the negative prompt: this model does not know 'blurry'"),
        (["a.json", *QUICK, "--lora", "style.pt"], "must be a .safetensors file"),
        (["a.json", *QUICK, "--lora", "style.safetensors"], "style.safetensors: no such file"),
        (["a.json", *QUICK, "--lora", "style.safetensors:nan"], "scale must be a number"),
        (["future.json"], "cannot read format 2"),
    ],
)
def test_bad_options_write_nothing(cli, words, message):
    Path("future.json").write_text('{"format_version": 2, "mev_wan_version": "9"}')
    status, printed = cli("generate", "--out", "v", *words)
    assert status == 1
    assert message in printed.err
    assert not Path("v").exists()
