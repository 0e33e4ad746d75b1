from dataclasses import replace

import pytest
import torch
from diffusers import LatteTransformer3DModel

from mev_wan import InputError, add_event_branch, run_timeline
from mev_wan.models.hosts import Host, check_host, descriptions, register_host
from mev_wan.models.hosts.descriptions import host_of
from tests.models.hosts.test_pipelines import FIRST, options, state
from tests.models.hosts.tiny import SANA, stock_model, stock_pipeline


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(descriptions, "_HOSTS", dict(descriptions._HOSTS))


def test_every_description_passes_and_the_model_is_left_as_it_was(kind):
    model = stock_model(kind)
    before, random = state(model), torch.get_rng_state()
    check_host(model)
    assert state(model) == before
    assert torch.equal(torch.get_rng_state(), random)
    check_host(model.bfloat16())
    check_host(add_event_branch(model, lora_rank=2))


@pytest.mark.parametrize(
    ("kind", "field", "wrong"),
    [
        ("wan", "model", torch.nn.Linear),
        ("wan", "fps", 0),
        ("wan", "fps", lambda config: config.rate),
        ("wan", "blocks", "layers"),
        ("wan", "text_attention", "cross"),
        ("wan", "text_attention", "attn1"),
        ("wan", "latent_frames", lambda arguments: arguments["hidden_states"].shape[1]),
        ("wan", "latent_frames", lambda arguments: arguments["num_frames"]),
        ("wan", "lora_targets", ("q_proj",)),
        ("wan", "shape_keys", ("depth",)),
        ("wan", "layout", "BFCHW"),
        ("wan", "flow", "epsilon"),
        ("wan", "norm_before_text", "norm9"),
        ("vace", "arguments", None),
        ("vace", "blocks", ("vace_blocks",)),
        ("mochi", "text_projection", None),
        ("mochi", "text_projection", "caption_proj"),
        ("mochi", "text_projection", "time_embed"),
        ("mochi", "start_from", {"key": "attn2.to_k"}),
        ("mochi", "start_from", {"value": "ff.net.2"}),
    ],
)
def test_a_wrong_field_is_named_at_first_use_and_nothing_changes(kind, field, wrong):
    model = stock_model(kind)
    host, before = replace(host_of(model), **{field: wrong}), state(model)
    descriptions._HOSTS[type(model)] = host
    with pytest.raises(InputError, match=rf"Host\.{field}\b"):
        add_event_branch(model)
    assert state(model) == before


def test_tokens_that_are_not_frame_major_are_found():
    model = stock_model("ltx")
    model.proj_in.register_forward_hook(lambda _, __, x: x.flip(1))
    with pytest.raises(InputError, match=r"Host\.blocks: their tokens are not in the order of the frames"):
        check_host(model)


def test_a_text_attention_that_changes_its_text_itself_is_found():
    model = stock_model("ltx")
    stock = model.transformer_blocks[0].attn2.processor
    model.transformer_blocks[0].attn2.processor = lambda attn, x, text, *args: stock(attn, x, 3 * text, *args)
    with pytest.raises(InputError, match=r"Host\.text_attention: it does more to its text"):
        check_host(model)


def test_a_factorised_model_is_sent_to_the_plain_layer():
    model = LatteTransformer3DModel(2, 8, 4, patch_size=2, norm_type="ada_norm_single", caption_channels=8)
    with pytest.raises(InputError, match=r"use mev_wan\.nn's layer directly"):
        check_host(model, Host(LatteTransformer3DModel, fps=8))


def test_a_class_and_a_rate_describe_a_new_host():
    pipe, given = stock_pipeline("sana"), SANA
    expected = run_timeline(pipe, FIRST, **options(**given)).frames
    register_host(Host(type(pipe.transformer), fps=16))
    assert torch.equal(run_timeline(pipe, FIRST, **options(**given)).frames, expected)
    register_host(Host(type(pipe.transformer), fps=16, frame_stride="stride"))
    with pytest.raises(InputError, match=r"Host\.frame_stride"):
        run_timeline(pipe, FIRST)
