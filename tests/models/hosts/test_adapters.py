import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from mev_wan import InputError, MEVWanPipeline, add_event_branch, load_event_adapter, save_event_adapter
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.models.folder import NANO
from tests.fixtures import disturb_adapter, relative_error
from tests.models.hosts.tiny import denoise, stock_model


@pytest.fixture
def saved(trained, tmp_path):
    save_event_adapter(trained, tmp_path / "adapter", base="lab/base")
    return tmp_path / "adapter"


@pytest.fixture
def ltx_adapter(tmp_path):
    save_event_adapter(add_event_branch(stock_model("ltx")), tmp_path / "ltx", base="lab/ltx")
    return tmp_path / "ltx"


def test_a_reload_gives_the_same_result_in_the_place_of_any_other_adapter(kind, trained, saved, timing, tmp_path):
    assert sorted(path.name for path in saved.iterdir()) == ["adapter.json", "adapter.safetensors"]
    no_lora = disturb_adapter(add_event_branch(stock_model(kind), "paper"))
    save_event_adapter(no_lora, tmp_path / "no-lora")
    model = stock_model(kind)
    for folder, original in ((saved, trained), (tmp_path / "no-lora", no_lora), (saved, trained)):
        assert torch.equal(denoise(load_event_adapter(model, folder), **timing), denoise(original, **timing))


def test_it_loads_on_the_same_base_in_bfloat16(kind, trained, saved, timing):
    result = denoise(load_event_adapter(stock_model(kind).to(torch.bfloat16), saved), **timing)
    assert result.dtype == torch.bfloat16
    assert relative_error(result, denoise(trained, **timing)) < 0.03


def test_fused_projections_do_not_hide_the_lora(kind, trained, saved, timing):
    model = stock_model(kind)
    model.fuse_qkv_projections()
    for _ in range(2):
        assert torch.equal(denoise(load_event_adapter(model, saved), **timing), denoise(trained, **timing))


def test_the_branch_has_wans_names_and_the_lora_loads_in_stock_diffusers(kind, trained, saved):
    def branch(weights):
        return {name.partition("blocks.")[2] for name in weights if ".0.event_attn." in name}

    weights, stock = load_file(saved / "adapter.safetensors"), stock_model(kind)
    assert branch(weights) == branch(load_file(NANO / "adapter" / "adapter.safetensors"))
    lora = {name: weight for name, weight in weights.items() if ".lora_" in name}
    assert len(lora) == 2 * 2 * (10 if kind == "ltx" else 6)
    stock.load_lora_adapter(lora, prefix=None, adapter_name="lora")
    stock.set_adapters("lora", 6 / 2)
    assert relative_error(denoise(trained), denoise(stock)) < 1e-5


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
    assert "host" not in json.loads((NANO / "adapter" / "adapter.json").read_text())
    assert find_adapter("nano")[1].host == "WanTransformer3DModel"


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
