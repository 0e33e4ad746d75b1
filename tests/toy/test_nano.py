import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline

from mev_wan import Event, InputError, MEVWanPipeline, Timeline
from mev_wan.data import read_video
from mev_wan.files.stored import read_stored
from mev_wan.models.adapters.settings import AdapterConfig
from mev_wan.models.folder import NANO, ModelFolder
from mev_wan.models.sampling import SamplingFile
from mev_wan.toy import world
from mev_wan.toy.demo import run_demo
from mev_wan.toy.experiment import evaluate
from mev_wan.toy.nano.build import Budget, build_nano
from mev_wan.toy.seams import MODES, remake_videos, score_seams
from tests.fixtures import relative_error


def test_the_shipped_adapter_puts_events_on_time(tmp_path):
    nano, timelines = ModelFolder.find("nano"), world.held_out_timelines(48)
    shipped = evaluate("shipped", nano, nano.adapter, timelines, tmp_path / "shipped").score
    assert shipped.right_frames >= 0.92
    assert shipped.tga >= 0.97


@pytest.mark.parametrize("mode", MODES)
def test_the_shipped_adapter_takes_given_frames(mode):
    pipe = MEVWanPipeline.from_pretrained("nano")
    pipe.load_event_adapter("nano")
    remakes = remake_videos(pipe, world.held_out_timelines(4), mode)
    for each in remakes:  # the seams are where they are measured; a picture comes back through the VAE
        changed = (each.frames != each.original).any((1, 2, 3)).nonzero()[0]
        assert [frame for frame in changed if frame or mode != "image"] == list(each.new)
    score = score_seams(remakes)
    assert score.right_new_frames >= 0.8
    assert score.jumps <= score.original_jumps + 0.25


def test_nano_turbo_follows_a_timeline_in_four_passes(tmp_path):
    turbo, timelines = ModelFolder.find("nano-turbo"), world.held_out_timelines(32)
    assert (turbo.info.sampling.num_inference_steps, turbo.info.sampling.guidance_scale) == (4, 1)
    assert evaluate("", turbo, None, timelines, tmp_path / "none").score.right_frames >= 0.78
    assert evaluate("", turbo, turbo.adapter, timelines, tmp_path / "adapter").score.right_frames >= 0.83


def test_with_no_adapter_a_timeline_still_beats_the_flat_prompt(tmp_path):
    nano, timelines = ModelFolder.find("nano"), world.held_out_timelines(32)
    flat, timed = (evaluate("", nano, None, timelines, tmp_path / str(flat), flat).score for flat in (True, False))
    assert 0.6 < flat.right_frames < timed.right_frames


def test_nano_is_a_small_stock_pipeline():
    assert sum(path.stat().st_size for path in NANO.rglob("*") if path.is_file()) <= 10_000_000
    ours, stock = MEVWanPipeline.from_pretrained("nano"), WanPipeline.from_pretrained(NANO)
    settings = ours.sampling.model_dump(exclude={"fps"})
    expected = stock("the red ball moves up", generator=torch.Generator().manual_seed(0), **settings).frames
    actual = ours("the red ball moves up", generator=torch.Generator().manual_seed(0)).frames
    assert relative_error(actual, expected) < 1e-5


def test_a_word_that_nano_does_not_know_is_named_with_those_it_does():
    with pytest.raises(InputError, match=r"does not know 'Purple'.*blue dark down green left"):
        MEVWanPipeline.from_pretrained("nano")(Timeline(world.PROMPT, [Event("The Purple ball moves up.", 0, 3)]))


def test_the_recipe_builds_a_model_like_the_shipped_one(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        build_nano(tmp_path / "nano", Budget(2, 2, 2, 2, 2, 2))
    built = {path.relative_to(tmp_path / "nano") for path in (tmp_path / "nano").rglob("*")}
    assert built == {path.relative_to(NANO) for path in NANO.rglob("*")}
    for name, schema in (("sampling.json", SamplingFile), ("adapter/adapter.json", AdapterConfig)):
        ours, shipped = (read_stored(folder / name, schema) for folder in (tmp_path / "nano", NANO))
        assert ours.model_dump(exclude={"format_version"}) == shipped.model_dump(exclude={"format_version"})
    MEVWanPipeline.from_pretrained(tmp_path / "nano").load_event_adapter(tmp_path / "nano" / "adapter")


def test_the_recipe_refuses_zero_steps_before_it_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["nano", "--out", str(tmp_path / "nano"), "--turbo-steps", "0"])
    with pytest.raises(SystemExit):
        runpy.run_module("mev_wan.toy.nano")
    assert "must be 1 or more" in capsys.readouterr().err


def test_the_demo_trains_scores_and_leaves_a_page_whose_videos_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_demo(Path("demo"), takes=32, steps=20, test_timelines=8)
    scores = json.loads(Path("demo/scores.json").read_text())
    assert scores["trained"]["right_frames"] > scores["flat"]["right_frames"] + 0.05
    page = Path("demo/index.html").read_text(encoding="utf-8")
    videos = re.findall(r'<video src="(.*?)"', page)
    assert [read_video(Path("demo", video)).shape for video in set(videos)] == [(49, 32, 32, 3)] * (4 * 8 + 2)
    assert not Path("demo/media").exists()  # the videos are in the page's folder already
    table = json.loads(Path("demo/statistics.json").read_text())["methods"]
    for name, row in zip(("flat", "untrained", "trained", "shipped"), table.values(), strict=True):
        assert {key: row["scores"][key]["value"] for key in scores[name]} == pytest.approx(scores[name])
    assert Path("demo/filmstrip.png").exists()
    assert "A retake" in page
    assert f"{scores['flat']['right_frames']:.1%}" in page
    assert world.held_out_timelines(1)[0].events[0].caption in page
