import re
import runpy
from functools import partial

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, MochiPipeline, MochiTransformer3DModel

from mev_wan import Event, Timeline, add_event_branch, run_timeline, save_event_adapter
from mev_wan.models.hosts import descriptions
from tests.docs.pages import DOCS, ROOT, run_page
from tests.fixtures import TEXT_DIM, disturb_adapter, relative_error
from tests.models.hosts.tiny import TEXT_LENGTH, stock_model, stock_pipeline, text_parts

SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": TEXT_LENGTH}


def test_the_model_written_from_scratch_learns_each_events_timing(capsys):
    example = ROOT / "examples" / "own_model.py"
    assert len(example.read_text(encoding="utf-8").splitlines()) < 60
    runpy.run_path(str(example), run_name="__main__")
    with_events, without = map(int, re.findall(r"(\d+)% right frames", capsys.readouterr().out))
    assert with_events >= 90
    assert without <= 35  # chance is 25


@pytest.fixture
def guide(tmp_path, monkeypatch):
    """The names that the guide's code blocks leave, run in order as they stand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(descriptions, "_HOSTS", dict(descriptions._HOSTS))
    return run_page(DOCS / "hosts.md")


def test_the_guides_code_runs(guide):
    assert guide["part"].shape == (1, 100, 256)
    assert guide["model"].transformer_blocks[0].event_attn.gate.grad.any()
    torch.testing.assert_close(guide["again"].state_dict(), guide["model"].state_dict())
    save_event_adapter(add_event_branch(stock_model("cogvideox")), "cog")
    assert guide["make_video"](stock_pipeline("cogvideox"), "cog", **SMALL).shape == (17, 32, 32, 3)


def test_the_guides_third_host_runs_through_its_own_pipeline(guide):
    def sample(run, prompt):
        return run(prompt, generator=torch.Generator().manual_seed(0), num_frames=13, output_type="latent", **SMALL)[0]

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "pooled_projection_dim": 12}
    model = MochiTransformer3DModel(**sizes, text_embed_dim=TEXT_DIM, time_embed_dim=8)
    pipe = MochiPipeline(FlowMatchEulerDiscreteScheduler(), None, transformer=model, **text_parts())
    timeline = Timeline("a hill", [Event("up", 0, 1), Event("down", 1, 2)])
    expected = sample(pipe, "a hill")
    disturb_adapter(add_event_branch(model))
    assert relative_error(sample(partial(run_timeline, pipe), timeline), expected) > 1e-3
    for block in model.transformer_blocks:
        block.event_attn.gate.data.zero_()
    assert torch.equal(sample(partial(run_timeline, pipe), timeline), expected)
