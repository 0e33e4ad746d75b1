import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from mev_wan import (
    InputError,
    MEVWanPipeline,
    MEVWanTransformer3DModel,
    add_event_branch,
    load_event_adapter,
    save_event_adapter,
)
from mev_wan.models.adapters.settings import find_adapter
from tests.fixtures import disturb_adapter, relative_error
from tests.models.hosts.tiny import denoise, stock_model, stock_pipeline
from tests.stored.test_v1 import V1

few_kinds = pytest.mark.parametrize("kind", ["wan", "ltx", "cogvideox"])


@pytest.fixture
def saved(trained, tmp_path):
    save_event_adapter(trained, tmp_path / "adapter", base="lab/base")
    return tmp_path / "adapter"


@pytest.fixture
def ltx_adapter(tmp_path):
    save_event_adapter(add_event_branch(stock_model("ltx")), tmp_path / "ltx", base="lab/ltx")
    return tmp_path / "ltx"


def test_an_adapter_reloads_bit_for_bit(kind, trained, saved, timing):
    assert sorted(path.name for path in saved.iterdir()) == ["adapter.json", "adapter.safetensors"]
    assert torch.equal(denoise(load_event_adapter(stock_model(kind), saved), **timing), denoise(trained, **timing))


@pytest.mark.parametrize("kind", ["vace"])
def test_an_adapter_takes_the_place_of_any_other(kind, trained, saved, timing, tmp_path):
    no_lora = disturb_adapter(add_event_branch(stock_model(kind), "paper"))
    save_event_adapter(no_lora, tmp_path / "no-lora")
    model = stock_model(kind)
    for folder, original in ((saved, trained), (tmp_path / "no-lora", no_lora), (saved, trained)):
        assert torch.equal(denoise(load_event_adapter(model, folder), **timing), denoise(original, **timing))


@few_kinds
def test_it_loads_on_the_same_base_in_bfloat16(kind, trained, saved, timing):
    result = denoise(load_event_adapter(stock_model(kind).to(torch.bfloat16), saved), **timing)
    assert result.dtype == torch.bfloat16
    assert relative_error(result, denoise(trained, **timing)) < 0.03


@few_kinds
def test_fused_projections_do_not_hide_the_lora(kind, trained, saved, timing):
    model = stock_model(kind)
    model.fuse_qkv_projections()
    for _ in range(2):
        assert torch.equal(denoise(load_event_adapter(model, saved), **timing), denoise(trained, **timing))


@few_kinds
def test_the_lora_loads_in_stock_diffusers(kind, trained, saved):
    lora = {name: weight for name, weight in load_file(saved / "adapter.safetensors").items() if ".lora_" in name}
    assert len(lora) == 2 * 2 * (6 if kind == "cogvideox" else 10)
    stock = stock_model(kind)
    stock.load_lora_adapter(lora, prefix=None, adapter_name="lora")
    stock.set_adapters("lora", 6 / 2)
    assert relative_error(denoise(trained), denoise(stock)) < 1e-5


def test_the_adapter_alone_trains_and_every_part_of_it_has_a_gradient(trained, timing):
    denoise(trained, **timing).square().sum().backward()
    for name, weight in trained.named_parameters():
        assert weight.requires_grad == (weight.grad is not None) == (".event_" in name), name
    assert not trained.event_adapter.design.given_frames


def test_a_whole_branch_starts_as_a_copy_of_the_attention_that_reads_the_text():
    block = add_event_branch(stock_model("cogvideox", attention_bias=False)).transformer_blocks[1]
    assert torch.equal(block.event_attn.key.weight, block.attn1.to_k.weight)
    assert block.event_attn.key.weight.data_ptr() != block.attn1.to_k.weight.data_ptr()
    assert not block.event_attn.value.bias.any()
    assert torch.equal(block.event_attn.query_norm.weight, block.attn1.norm_q.weight.repeat(2))
    model = add_event_branch(stock_model("hunyuan"))
    double, single = model.transformer_blocks[0], model.single_transformer_blocks[0]
    assert torch.equal(double.event_attn.value.weight, double.attn.add_v_proj.weight)
    assert torch.equal(single.event_attn.value.weight, single.attn.to_v.weight)


@pytest.mark.parametrize(
    ("kind", "design"),
    [
        ("wan", {}),
        ("wan-image", {}),
        ("wan-image", {"branch_rank": 0}),
        ("wan", {"branch_rank": None}),
        ("wan-image", {"captions_in_text": False}),  # as in format 1
        ("wan", {"preset": "paper"}),
        ("wan", {"preset": "hard-mask", "captions_in_text": True, "branch_rank": 4}),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_adapter_of_the_fast_path_gives_its_result_in_stock_wan(kind, design, timing, tmp_path):
    fast = MEVWanTransformer3DModel.from_wan(stock_model(kind))
    assert add_event_branch(fast, lora_rank=2, **design) is fast
    save_event_adapter(disturb_adapter(fast), tmp_path)
    expected = denoise(fast, **timing)
    assert relative_error(denoise(load_event_adapter(stock_model(kind), tmp_path), **timing), expected) < 1e-5
    assert relative_error(denoise(fast), expected) > 5e-4


def test_stock_wan_under_checkpointing_has_the_fast_paths_gradients(timing):
    stock = disturb_adapter(add_event_branch(stock_model("wan"), lora_rank=2))
    fast = add_event_branch(MEVWanTransformer3DModel.from_wan(stock_model("wan")), lora_rank=2)
    fast.load_state_dict(stock.state_dict())
    stock.enable_gradient_checkpointing()
    for model in (stock, fast):
        denoise(model, **timing).square().mean().backward()
    gradients = ({name: weight.grad for name, weight in model.named_parameters()} for model in (stock, fast))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("kind", ["vace", "skyreels"])
@torch.no_grad()
def test_wans_adapter_loads_in_the_classes_that_hold_its_weights(kind, timing, tmp_path):
    wan, other = stock_model("wan"), stock_model(kind, seed=1)
    other.load_state_dict(wan.state_dict(), strict=False)
    save_event_adapter(disturb_adapter(add_event_branch(wan, lora_rank=2)), tmp_path)
    no_control = {"control_hidden_states_scale": torch.zeros(1)} if kind == "vace" else {}
    result = denoise(load_event_adapter(other, tmp_path), **timing, **no_control)
    assert relative_error(result, denoise(wan, **timing)) < 1e-5


def test_each_of_a_pipelines_two_experts_gets_its_own_half(timing, tmp_path):
    first, second = stock_pipeline("wan"), stock_pipeline("wan")
    first.transformer_2, second.transformer_2 = stock_model("wan", seed=1), stock_model("wan", seed=1)
    experts = add_event_branch(first, lora_rank=2).transformer, first.transformer_2
    expected = [denoise(disturb_adapter(expert), **timing) for expert in experts]
    save_event_adapter(first, tmp_path)
    assert load_event_adapter(second, tmp_path) is second
    alone = load_event_adapter(stock_model("wan", seed=1), tmp_path)
    results = [denoise(expert, **timing) for expert in (second.transformer, second.transformer_2, alone)]
    torch.testing.assert_close(results, [*expected, expected[1]], rtol=0, atol=0)


def test_an_adapter_loads_by_its_hub_id(ltx_adapter, monkeypatch):
    asked = []
    monkeypatch.setattr("mev_wan.models.adapters.settings.download", lambda *given: asked.append(given) or ltx_adapter)
    assert load_event_adapter(stock_model("ltx"), "lab/events", revision="v2").event_adapter.design.branch_rank == 8
    assert [(given[1], given[3]) for given in asked] == [("lab/events", {"revision": "v2"})]


def test_what_cannot_take_the_branch_is_told_why():
    for model, design, message in (
        (torch.nn.Linear(2, 2), {}, "Linear is not a known transformer"),
        ("ltx", {}, "neither a transformer nor a pipeline"),
        (stock_model("ltx"), {"preset": "papr"}, "unknown binding 'papr': choose from default, paper"),
        (stock_model("ltx"), {"preset": "flat"}, "lora_rank cannot be 0"),
        (stock_model("mochi"), {"captions_in_text": True}, "no text cross-attention"),
        (stock_model("cogvideox").to(torch.float8_e4m3fn), {}, "before quantising"),
    ):
        with pytest.raises(InputError, match=message):
            add_event_branch(model, **design)


def test_another_host_is_refused_by_name(ltx_adapter, stock_folder, cli, tmp_path):
    with pytest.raises(InputError, match="lab/ltx, a LTXVideoTransformer3DModel, and not for a CogVideoXTransformer"):
        load_event_adapter(stock_model("cogvideox"), ltx_adapter, allow_other_base=True)
    with pytest.raises(InputError, match="nano, a WanTransformer3DModel, and not for a LTXVideoTransformer"):
        load_event_adapter(stock_model("ltx"), "nano")
    with pytest.raises(InputError, match="and not for a WanTransformer3DModel"):
        MEVWanPipeline.from_pretrained(stock_folder).load_event_adapter(ltx_adapter)
    status, printed = cli("export", ltx_adapter, "--out", tmp_path / "out")
    assert status == 1
    assert "LTXVideoTransformer3DModel" in printed.err


def test_an_adapter_that_names_no_host_is_wans():
    assert "host" not in json.loads((V1 / "adapter" / "adapter.json").read_text())
    assert find_adapter(V1 / "adapter")[1].host == "WanTransformer3DModel"


def test_another_base_is_refused_and_left_as_it_was(ltx_adapter):
    other = stock_model("ltx", seed=1)
    with pytest.raises(InputError, match=r"made for lab/ltx, and .* has other weights"):
        load_event_adapter(other, ltx_adapter)
    assert other.state_dict().keys() == stock_model("ltx").state_dict().keys()
    assert load_event_adapter(other, ltx_adapter, allow_other_base=True).transformer_blocks[0].event_attn is not None
    with pytest.raises(InputError, match=r"\(num_layers 2\), not for .* \(num_layers 3\)"):
        load_event_adapter(stock_model("ltx", num_layers=3), ltx_adapter, allow_other_base=True)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("Lightricks/LTX-Video", "Lightricks/LTX-Video"),
        ("/home/me/my-ltx/transformer", "my-ltx"),
        ("/home/me/hub/models--Lightricks--LTX-Video/snapshots/8984fa/transformer", "Lightricks/LTX-Video"),
    ],
)
def test_the_base_is_named_without_a_private_path(source, name, tmp_path):
    model = stock_model("ltx")
    model.register_to_config(_name_or_path=source)
    save_event_adapter(add_event_branch(model), tmp_path)
    assert json.loads((tmp_path / "adapter.json").read_text())["base"] == name


def test_nothing_is_saved_over_a_folder_or_that_would_not_load(ltx_adapter, tmp_path):
    model = stock_model("ltx")
    with pytest.raises(InputError, match="has no event branch"):
        save_event_adapter(model, tmp_path / "new")
    with pytest.raises(InputError, match="already holds something"):
        save_event_adapter(add_event_branch(model, lora_rank=2), ltx_adapter)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_v"]), "style")
    model.fuse_lora()
    with pytest.raises(InputError, match="a style LoRA is fused"):
        save_event_adapter(model, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [ltx_adapter]
