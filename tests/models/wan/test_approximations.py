"""float8 products and the tiny decoder, from the options to the record. The CPU's `_scaled_mm` is the real call."""

import hashlib
from dataclasses import replace
from unittest.mock import patch
from weakref import WeakSet

import pytest
import torch
from safetensors.torch import save_file

from mev_wan import InputError, MEVWanPipeline, Timeline, generate
from mev_wan.data import read_video
from mev_wan.generation.record import read_record
from mev_wan.models.offload import place_pipeline
from mev_wan.models.vae import choose_decoder, to_frames
from mev_wan.models.wan import float8
from tests.fixtures import relative_error, stock_transformer
from tests.models.vae.test_tiny import random_weights
from tests.models.wan.test_conditioning import SMALL, TIMELINE, sample, with_adapter


@pytest.fixture
def pipe(stock_folder, monkeypatch):
    monkeypatch.setattr(float8, "DEVICES", ("cpu",))
    return MEVWanPipeline.from_pretrained(stock_folder)


def latents(pipe, prompt=TIMELINE, **options):
    return sample(pipe, prompt, output_type="latent", guidance_scale=1, **options)


def write_lora(path):
    sizes = {"attn1.to_v": (32, 32), "ffn.net.2": (48, 32)}
    factors = {f"blocks.0.{name}.lora_A.weight": torch.randn(2, size[0]) for name, size in sizes.items()}
    save_file(factors | {f"blocks.0.{name}.lora_B.weight": torch.randn(32, 2) / 4 for name in sizes}, path)
    return path


def test_a_product_is_that_of_the_rounded_rows():
    def rounded(x):
        peak = x.abs().amax(-1, keepdim=True)
        return (x / peak * 448).to(torch.float8_e4m3fn).double() * peak / 448

    x, weight, bias = torch.randn(2, 9, 48) * torch.logspace(-3, 3, 9)[:, None], torch.randn(32, 48), torch.randn(32)
    layer = float8.Float8Linear(weight, bias)
    for gelu, given in ((False, x), (True, torch.nn.functional.gelu(x, approximate="tanh"))):
        assert relative_error(layer(x, gelu), rounded(given) @ rounded(weight).T + bias) < 1e-5
    assert torch.equal(layer(0 * x), bias.expand(2, 9, -1))


def test_each_large_product_is_float8_and_each_weight_is_rounded_once_a_call(pipe):
    exact = latents(with_adapter(pipe))
    with (
        patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as product,
        patch.object(float8, "quantise_rows", wraps=float8.quantise_rows) as rounding,
    ):
        assert 1e-4 < relative_error(latents(pipe, quantise="fp8"), exact) < 0.02
    layers, steps = 2 * 8, SMALL["num_inference_steps"]
    assert (product.call_count, rounding.call_count) == (1 + layers * steps, 1 + layers * steps + layers)
    assert torch.equal(latents(pipe), exact)


def test_loras_on_the_video_and_on_an_event_apply(pipe, tmp_path):
    lora, without = write_lora(tmp_path / "a.safetensors"), latents(pipe)
    timeline = Timeline("a hill", [replace(TIMELINE.events[0], lora=str(lora)), *TIMELINE.events[1:]])

    def check(prompt=TIMELINE, **options):
        exact = latents(pipe, prompt, **options)
        error = relative_error(latents(pipe, prompt, quantise="fp8", **options), exact)
        assert 1e-4 < error < relative_error(without, exact) / 5

    check(timeline)
    pipe.load_lora_weights(lora)
    check()
    check(attention_kwargs={"scale": 0.3})
    check(callback_on_step_end=lambda *_: pipe.set_adapters(pipe.get_active_adapters(), 0.3) or {}, num_frames=17)


def test_the_first_experts_float8_copies_are_freed_before_the_seconds_are_made(pipe, monkeypatch):
    pipe = MEVWanPipeline.from_pipe(pipe, transformer_2=stock_transformer(1))
    pipe.register_to_config(boundary_ratio=0.9)
    alive, counts, make = WeakSet(), [], float8.Float8Linear

    def counted(*weights):
        alive.add(layer := make(*weights))
        counts.append(len(alive))
        return layer

    monkeypatch.setattr(float8, "Float8Linear", counted)
    latents(pipe, quantise="fp8")
    assert counts == [*range(1, 17)] * 2


def test_compiled_blocks_share_a_graph(pipe):
    expected, graphs = latents(pipe, quantise="fp8"), []
    torch._dynamo.reset()
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        assert relative_error(latents(pipe, quantise="fp8"), expected) < 2e-3
    assert len(graphs) == 1


def test_float8_is_refused_where_it_cannot_run(pipe, stock_folder, tmp_path, monkeypatch):
    place_pipeline(pipe, "group", torch.device("cpu"))
    with pytest.raises(InputError, match="can take no layer"):
        latents(pipe, quantise="fp8")

    def refused(message, **options):
        options = {"model": stock_folder, "quantise": "fp8", "device": "cpu"} | SMALL | options
        with patch.object(MEVWanPipeline, "from_pretrained", None), pytest.raises(InputError, match=message):
            generate(TIMELINE, tmp_path / "a.mp4", **options)

    refused("keeps all the blocks", offload="group")
    with patch.object(torch, "_scaled_mm", side_effect=RuntimeError("only supported on newer cards")):
        refused("in float32 .only supported on newer cards")
    monkeypatch.undo()
    refused("needs an NVIDIA GPU")


def test_both_are_recorded_inherited_and_turned_off(pipe, stock_folder, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(random_weights(), blob := tmp_path / "blob")
    (decoder := tmp_path / "taew2_1.safetensors").symlink_to(blob)
    options = {"quantise": "fp8", "decoder": decoder.name, "guidance_scale": 1} | SMALL
    generate(TIMELINE, "a.mp4", model=stock_folder, seed=1, **options)
    record = read_record(tmp_path / "a.json")
    assert (record.quantise, record.decoder) == ("fp8", str(decoder))
    assert record.made_from["decoder"] == hashlib.sha256(blob.read_bytes()).hexdigest()
    expected = torch.cat(list(choose_decoder(pipe.vae, file=decoder).pieces(latents(pipe, quantise="fp8"))), 2)
    assert (
        relative_error(sample(pipe, TIMELINE, output_type="pt", **options), expected.transpose(1, 2) / 2 + 0.5) < 1e-6
    )
    assert relative_error(read_video(tmp_path / "a.mp4"), to_frames(expected)[0]) < 0.1

    edited = generate(Timeline("a lake", TIMELINE.events), "b.mp4", from_video="a.mp4")
    assert read_record(edited.with_suffix(".json")).setup == record.setup
    assert cli("generate", "a.json", "--out=c.mp4", "--quantise=none", "--decoder=none")[0] == 0
    plain = read_record(tmp_path / "c.json")
    assert (plain.quantise, plain.decoder, "decoder" in plain.made_from) == (None, None, False)
    for name in ("quantise", "decoder"):
        with pytest.raises(InputError, match=f"its {name} is not what is asked"):
            generate(TIMELINE, "a.mp4", model=stock_folder, seed=1, resume=True, **options | {name: None})

    save_file(random_weights(), blob)
    with pytest.raises(InputError, match="its decoder has changed"):
        generate("a.json", "d.mp4")
    status, printed = cli("generate", "c.json", "--out=d.mp4", "--decoder=absent/taew2_1.safetensors")
    assert (status, "no such file" in printed.err) == (1, True)
