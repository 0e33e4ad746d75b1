"""`mev_wan.generate`, as a library."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mev_wan import Event, InputError, MEVWanPipeline, Timeline, add_event_branch, generate
from mev_wan.generation.options import OPTIONS

TIMELINE = Timeline("a ball", [Event("the red ball moves left", 0, 0.5), Event("the blue ball moves up", 0.5, 1)])


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    return pipe


def test_a_loaded_pipelines_record_makes_its_video_again(pipe):
    layer = "transformer.blocks.0.attn1.to_v.lora_{}.weight"
    save_file({layer.format("A"): torch.randn(2, 128), layer.format("B"): torch.randn(128, 2)}, "s.safetensors")
    pipe.load_lora_weights("s.safetensors", "style")
    pipe.set_adapters("style", 0.5)
    pipe.sampling = pipe.sampling.replace(num_inference_steps=2)
    loaded = generate(TIMELINE, "a.mp4", model=pipe, seed=3).read_bytes()
    assert loaded == generate("a.json", "b.mp4", device="cpu").read_bytes()
    named = {"model": "nano", "lora": "s.safetensors:0.5", "steps": 2, "seed": 3, "device": "cpu"}
    assert loaded == generate(TIMELINE, "c.mp4", **named).read_bytes()


def test_a_pipeline_that_no_files_describe_is_not_passed_off_as_its_base(pipe):
    add_event_branch(pipe)
    video = generate(TIMELINE, "a.mp4", model=pipe, steps=1)
    with pytest.raises(InputError, match="no files describe"):
        generate("a.json", "b.mp4")
    assert generate("a.json", "b.mp4", model=pipe).read_bytes() == video.read_bytes()


def test_it_reports_progress_prints_nothing_and_stops_cleanly(pipe, capsys):
    seen = []
    capsys.readouterr()
    generate([TIMELINE, TIMELINE.scaled_to(2)], "v", model=pipe, steps=2, progress=seen.append)
    assert [(p.stage[0], p.done, p.total) for p in seen] == [*zip("ddwddw", (1, 2, 2, 3, 4, 4), [4] * 6, strict=True)]
    assert (seen[-1].video, *capsys.readouterr()) == (Path("v/video-0002.mp4"), "", "")
    with pytest.raises(ZeroDivisionError):
        generate(TIMELINE, "stopped/a.mp4", model=pipe, progress=lambda _: 1 / 0)
    assert not list(Path("stopped").iterdir())


def test_a_launchers_variables_count_only_when_asked(pipe, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert generate(TIMELINE, "a.mp4", model=pipe, steps=1).is_file()
    assert generate(TIMELINE, "b.mp4", model=pipe, steps=1, distributed=True) == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loras": []}, "there is no option 'loras'; did you mean `lora`?"),
        ({"model": 3}, "`model` must be a name or a path, not 3"),
        ({"steps": "many"}, "`steps` must be a whole number, not 'many'"),
        ({"preset": "quick"}, "`preset` must be 'exact' or 'fast', not 'quick'"),
        ({"steps": 2, "num_inference_steps": 3}, "`num_inference_steps` is given twice"),
        ({"adapter": "none"}, "`adapter` is for loading a model"),
    ],
)
def test_a_wrong_keyword_is_named(pipe, keywords, message):
    with pytest.raises(InputError, match=re.escape(message)):
        generate(TIMELINE, "a.mp4", **{"model": pipe} | keywords)


def test_the_docstring_lists_every_keyword():
    assert [k for k, field in OPTIONS.items() if not re.search(f"`({k}|{field.title})[`=]", generate.__doc__)] == []
