import pytest
import torch
import yaml
from diffusers import WanPipeline
from safetensors.torch import load_file

from mev_wan import Event, MEVWanPipeline, Timeline
from mev_wan.models.adapters.settings import AdapterConfig, AdapterDesign
from mev_wan.models.adapters.weights import adapter_tensors, add_adapter, save_adapter
from mev_wan.models.sampling import Sampling
from tests.fixtures import disturb_adapter, relative_error

SAMPLING = Sampling(height=16, width=16, num_frames=5, num_inference_steps=2)
TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 0.3), Event("it stretches", 0.3, 0.8)])


def sample(pipe, prompt):
    settings = SAMPLING.model_dump(exclude={"fps"})
    return pipe(prompt, generator=torch.Generator().manual_seed(1), output_type="latent", **settings).frames


@pytest.fixture
def trained(stock_folder, tmp_path):
    pipe, design = MEVWanPipeline.from_pretrained(stock_folder), AdapterDesign(lora_rank=4, lora_alpha=12)
    add_adapter(pipe.transformer, design)
    config = AdapterConfig(base=str(stock_folder), base_shape={}, design=design, flow_shift=3, sampling=SAMPLING)
    save_adapter(tmp_path / "adapter", config, adapter_tensors(disturb_adapter(pipe.transformer)))
    pipe.sampling = SAMPLING
    return pipe


@pytest.fixture
def export(trained, cli, tmp_path, stock_folder):
    def export(form):
        out = tmp_path / "out"
        assert cli("export", tmp_path / "adapter", "--format", form, "--out", out)[0] == 0
        assert yaml.safe_load((out / "README.md").read_text().split("---")[1])["pipeline_tag"] == "text-to-video"
        assert not [path for path in out.rglob("*.*") if str(stock_folder.parent).encode() in path.read_bytes()]
        return out

    return export


@pytest.mark.parametrize("form", ["diffusers", "comfyui"])
def test_the_lora_alone_loads_in_stock_diffusers_with_its_alpha(export, trained, stock_folder, form):
    stock = WanPipeline.from_pretrained(stock_folder)
    (weights,) = export(form).glob("*.safetensors")
    stock.load_lora_weights(weights.parent, weight_name=weights.name)
    assert relative_error(sample(stock, "a hill"), sample(trained, "a hill")) < 1e-5


def test_comfyuis_keys_are_those_of_wans_original_code(export):
    layers = [f"{attention}.{part}" for attention in ("self_attn", "cross_attn") for part in "qkvo"] + [
        "ffn.0",
        "ffn.2",
    ]
    assert set(load_file(export("comfyui") / "lora.safetensors")) == {
        f"diffusion_model.blocks.{block}.{layer}.{part}"
        for block in (0, 1)
        for layer in layers
        for part in ("lora_down.weight", "lora_up.weight", "alpha")
    }


def test_a_merged_model_makes_the_adapters_video(export, trained):
    merged = MEVWanPipeline.from_pretrained(export("merged"))
    assert merged.sampling == SAMPLING
    assert relative_error(sample(merged, TIMELINE), sample(trained, TIMELINE)) < 1e-5


def test_an_exported_adapter_loads_and_is_never_written_over(export, trained, stock_folder, cli, tmp_path):
    pipe = MEVWanPipeline.from_pretrained(stock_folder)
    pipe.load_event_adapter(export("adapter"))
    assert torch.equal(sample(pipe, TIMELINE), sample(trained, TIMELINE))
    status, printed = cli("export", tmp_path / "adapter", "--out", tmp_path / "out")
    assert status == 1
    assert "not empty" in printed.err


def test_an_adapter_with_no_lora_merges_and_has_nothing_for_other_tools(stock_folder, cli, tmp_path):
    pipe, design = MEVWanPipeline.from_pretrained(stock_folder), AdapterDesign(lora_rank=0)
    add_adapter(pipe.transformer, design)
    config = AdapterConfig(base=str(stock_folder), base_shape={}, design=design, flow_shift=3, sampling=SAMPLING)
    save_adapter(tmp_path / "adapter", config, adapter_tensors(disturb_adapter(pipe.transformer)))
    pipe.sampling = SAMPLING
    status, printed = cli("export", tmp_path / "adapter", "--format", "diffusers", "--out", tmp_path / "out")
    assert (status, "it has no LoRA" in printed.err) == (1, True)
    assert cli("export", tmp_path / "adapter", "--format", "merged", "--out", tmp_path / "out")[0] == 0
    merged = MEVWanPipeline.from_pretrained(tmp_path / "out")
    assert relative_error(sample(merged, TIMELINE), sample(pipe, TIMELINE)) < 1e-5
