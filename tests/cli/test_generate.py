"""The files that `generate` leaves, and its options for many videos and small cards."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mev_wan import InputError, generate, read_timeline
from mev_wan.cli import main
from mev_wan.data import read_video
from mev_wan.generation import load, memory, run
from mev_wan.generation.generate import plan_jobs
from mev_wan.generation.options import Runtime, Setup
from mev_wan.generation.record import read_record
from mev_wan.models.folder import NANO
from mev_wan.models.vae.wan import WanDecoder
from tests.fixtures import edit_json, relative_error, write_nano_lora
from tests.stored.test_v1 import V1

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
    assert (record["format_version"], record["seed"], record["negative_prompt"]) == (2, 7, "green")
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
    write_outputs = run.write_outputs

    def stop_in_the_third(job, pieces, *record):
        def interrupted():
            yield next(pieces)
            raise KeyboardInterrupt

        write_outputs(job, interrupted() if job.target.stem.endswith("3") else pieces, *record)

    words = "generate", "many.jsonl", *QUICK, "--out", "v"
    with monkeypatch.context() as patch:
        patch.setattr(run, "write_outputs", stop_in_the_third)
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
    monkeypatch.setattr(memory, "free_ram", lambda: 6 << 20)
    words = "generate", "a.json", *QUICK, "--height", 2048, "--width", 4096, "--out", "v.mp4"
    with monkeypatch.context() as patch:
        patch.setattr(load, "_load", None)
        status, printed = cli(*words)
    (line,) = printed.err.splitlines()
    assert status == 1
    assert line.startswith("mev-wan: a.json: 17 frames of 2048×4096 need at least")
    assert cli("generate", "a.json", *QUICK, "--out", "v.mp4", *line.split("What should fit: ")[1].split())[0] == 0


def test_running_out_of_memory_is_one_message(cli, monkeypatch):
    monkeypatch.setattr(run, "load_setup", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    status, printed = cli("generate", "a.json", *QUICK, "--out", "v.mp4")
    (line,) = printed.err.splitlines()
    assert status == 1
    assert "out of memory, in a run of up to 17 frames of 32×32" in line


@pytest.mark.parametrize("failures", [1, 2])
def test_a_decode_that_runs_out_of_memory_loses_no_denoising(cli, monkeypatch, failures):
    decode, tiled = WanDecoder._decode, []

    def failing(decoder, latents):
        tiled.append(decoder.tiled)
        if len(tiled) <= failures:
            raise torch.OutOfMemoryError
        return decode(decoder, latents)

    words = "generate", "a.json", *QUICK, "--num-frames", 5, "--width", 272, "--out"
    assert cli(*words, "tiled.mp4", "--vae-tiling")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(WanDecoder, "_decode", failing)
        assert cli(*words, "v.mp4")[0] == 0
    assert tiled == [False, *[True] * failures]
    assert cli("generate", "v.json", "--out", "again.mp4")[0] == 0
    assert Path("v.mp4").read_bytes() == Path("tiled.mp4").read_bytes() == Path("again.mp4").read_bytes()
    assert cli(*words, "v.mp4", "--resume")[1].err == "1 of 1 videos are already made\n"


def test_weights_are_known_by_their_content(cli):
    shutil.copytree(NANO / "adapter", "mine")
    shutil.copytree(NANO / "adapter", "moved")
    words = "generate", "a.json", *QUICK, "--out", "v.mp4", "--resume", "--adapter"
    assert cli(*words, "mine")[0] == 0
    assert "already made" in cli(*words, "moved")[1].err
    weights = load_file("moved/adapter.safetensors")
    weights["blocks.0.event_attn.gate"] += 1
    save_file(weights, "mine/adapter.safetensors")
    assert "its adapter is not what is asked for now" in cli(*words, "mine")[1].err
    assert "its adapter has changed" in cli("generate", "v.json", "--out", "again.mp4")[1].err
    assert cli("generate", "v.json", "--out", "again.mp4", "--adapter", "mine")[0] == 0


def test_a_record_without_hashes_keeps_its_settings_and_cannot_be_resumed(cli, stock_folder):
    shutil.copytree(stock_folder, "wan")
    size = "--model", "wan", "--height", 16, "--width", 16, "--steps", 2
    assert (
        cli("generate", "a.json", *size, "--shift", 3, "--guidance", 5, "--negative-prompt", "", "--out", "v.mp4")[0]
        == 0
    )
    settings = json.loads(Path("v.json").read_text())["settings"]
    del settings["shift"]
    edit_json(Path("v.json"), drop=["made_from", "dtype"], settings=settings)
    assert cli("generate", "v.json", "--out", "again.mp4")[0] == 0
    assert cli("generate", "a.json", *size, "--out", "advised.mp4")[0] == 0
    assert Path("again.mp4").read_bytes() == Path("v.mp4").read_bytes() != Path("advised.mp4").read_bytes()
    advised = json.loads(Path("advised.json").read_text())
    assert (advised["settings"]["shift"], advised["settings"]["guidance_scale"]) == (8, 6)
    assert "blurry" in advised["negative_prompt"]

    (job,) = plan_jobs([Path("v.json")], Path("v.mp4"), {})
    assert "has no hashes" in read_record(Path("v.json")).differs_from(job)


def test_a_record_of_nanos_first_adapter_says_what_it_lacks(cli):
    words = "generate", shutil.copy(V1 / "videos/ball.json", "ball.json"), "--out", "again.mp4"
    assert "its adapter has changed" in cli(*words)[1].err
    edit_json(Path("ball.json"), adapter="nano-v1", made_from={"adapter": "0" * 64})
    assert "its adapter has changed" in cli(*words)[1].err
    assert cli(*words, "--adapter", "nano")[0] == 0
    assert read_video("again.mp4").shape == read_video(V1 / "videos/ball.mp4").shape


@pytest.mark.parametrize("other", ["at work", "done", "another program"])
def test_two_runs_never_replace_each_others_video(cli, monkeypatch, other):
    words, results = ("generate", "a.json", *QUICK, "--out", "v.mp4"), []
    name = "load_setup" if other == "done" else "_videos"
    original = getattr(run, name)

    def with_a_rival(*arguments, **options):
        monkeypatch.setattr(run, name, original)
        results.append(
            shutil.copy("a.json", "v.mp4") if other == "another program" else main([*map(str, words), "--seed=1"])
        )
        return original(*arguments, **options)

    monkeypatch.setattr(run, name, with_a_rival)
    status = cli(*words)[0]
    if other == "another program":
        assert (status, Path("v.mp4").read_text()) == (1, Path("a.json").read_text())
        assert read_video(next(Path().glob("v-*.mp4"))).shape == (17, 32, 32, 3)
    else:
        seed = json.loads(Path("v.json").read_text())["seed"]
        assert (status, *results, seed) == ((1, 0, 1) if other == "done" else (0, 1, 0))
    assert not list(Path().glob(".*"))


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs a folder that even root cannot write to")
def test_a_folder_that_cannot_be_written_fails_before_loading(cli, monkeypatch):
    monkeypatch.setattr(run, "load_setup", None)
    status, printed = cli("generate", "a.json", *QUICK, "--out", "/proc")
    assert (status, "/proc: cannot be written to" in printed.err) == (1, True)


def test_float16_keeps_the_text_encoder_and_the_vae_out_of_it():
    pipe = load.load_setup(Setup(model="nano", dtype="float16"), Runtime(device="cpu"))
    dtypes = pipe.transformer.proj_out.weight.dtype, pipe.text_encoder.dtype, pipe.vae.dtype
    assert dtypes == (torch.float16, torch.bfloat16, torch.float32)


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
        (["a.json", *QUICK, "--sampler", "ddim"], "one of unipc, euler, dpm++, renoise, fastwan"),
        (["a.json", *QUICK, "--shift", "0"], "--shift must be greater than 0"),
        (["a.json", *QUICK, "--seed", "1", "--seed", "2"], "--seed takes one value, and is given 1 and 2"),
        (["future.json"], "cannot read format 9"),
    ],
)
def test_bad_options_write_nothing(cli, words, message):
    Path("future.json").write_text('{"format_version": 9, "mev_wan_version": "9"}')
    status, printed = cli("generate", "--out", "v", *words)
    assert status == 1
    assert message in printed.err
    assert not Path("v").exists()


def test_the_python_call_makes_what_the_command_makes(cli):
    assert cli("generate", "a.json", *QUICK, "--seed", 3, "--out", "command/a.mp4")[0] == 0
    assert generate(read_timeline("a.json"), "call/a.mp4", model="nano", steps=1, seed=3) == Path("call/a.mp4")
    assert contents("call") == contents("command")
    assert generate(["command/a.json"], "again") == [Path("again/a.mp4")]
    with pytest.raises(InputError, match="it exists"):
        generate("a.json", "call/a.mp4", model="nano")
    with pytest.raises(InputError, match="stepz"):
        generate("a.json", "new.mp4", model="nano", stepz=2)


def test_two_ranks_make_one_video_together_as_one_does_alone(cli):
    Image.fromarray(np.full((32, 32, 3), 200, np.uint8)).save("grey.png")
    write_nano_lora(Path("style.safetensors"))
    Path("ball.yaml").write_text(
        "events: [{caption: the red ball moves left, duration: 1.4}, "
        "{caption: the blue ball moves up, duration: 1.6, lora: style.safetensors}]\n"
        "keyframes: [{time: 2, image: grey.png}]"
    )
    words = "generate", "ball.yaml", "--model=nano", "--sampler=fastwan"
    words += "--device=cpu", "--out"
    assert cli(*words, "alone.mp4")[0] == 0
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    torchrun += "--log-dir=logs", "--redirects=2"
    run = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "mev_wan", *words, "two.mp4"],
        capture_output=True,
        env=os.environ | {"TQDM_DISABLE": ""},
    )
    assert (run.returncode, run.stdout.split()) == (0, [b"two.mp4"]), run.stderr
    assert [b"Generating: 100%" in log.read_bytes() for log in Path("logs").rglob("stderr.log")] == [True, True]
    assert relative_error(read_video("two.mp4"), read_video("alone.mp4")) < 0.01


def test_a_good_run_prints_its_path_and_the_settings_that_it_chose(cli):
    status, printed = cli("generate", "a.json", *QUICK, "--out", "v.mp4")
    chosen = "  seed 0, 17 frames of 32×32 at 16 a second, steps 1, guidance 4.5, shift 8, adapter nano"
    assert (status, printed.out, printed.err.splitlines()[-1]) == (0, "v.mp4\n", chosen)
