"""Each layout of a LoRA file, against the same change made to a stock model's weights by hand."""

import json

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import save_file

from mev_wan import InputError, MEVWanPipeline
from tests.fixtures import TEXT_DIM, relative_error

SEEDED = torch.Generator().manual_seed(0)
DOWN, UP, VECTOR = (torch.randn(shape, generator=SEEDED) / 4 for shape in ((4, 32), (32, 4), (32,)))
TABLE, PATCH = (torch.randn(shape, generator=SEEDED) / 4 for shape in ((1, 6, 32), (32, 16, 1, 2, 2)))
CALL = (
    torch.randn(1, 16, 2, 4, 4, generator=SEEDED),
    torch.tensor([500.0]),
    torch.randn(1, 7, TEXT_DIM, generator=SEEDED),
)
WEIGHT = "blocks.1.attn2.to_out.0.weight"
DISTILLED = {
    "diffusion_model.blocks.1.cross_attn.o.lora_down.weight": DOWN,
    "diffusion_model.blocks.1.cross_attn.o.lora_up.weight": UP,
    "diffusion_model.blocks.1.cross_attn.o.diff_b": VECTOR,
    "diffusion_model.blocks.0.norm3.diff": VECTOR,
    "diffusion_model.blocks.0.self_attn.norm_q.diff": VECTOR,
    "diffusion_model.blocks.0.diff_m": TABLE,
    "diffusion_model.head.diff_m": TABLE[:, :2],
    "diffusion_model.patch_embedding.diff": PATCH,
    "diffusion_model.time_embedding.2.diff_b": VECTOR,
}
DISTILLED_CHANGES = {
    WEIGHT: UP @ DOWN,
    "blocks.1.attn2.to_out.0.bias": VECTOR,
    "blocks.0.norm2.weight": VECTOR,
    "blocks.0.attn1.norm_q.weight": VECTOR,
    "blocks.0.scale_shift_table": TABLE,
    "scale_shift_table": TABLE[:, :2],
    "patch_embedding.weight": PATCH,
    "condition_embedder.time_embedder.linear_2.bias": VECTOR,
}


@pytest.fixture
def stock(stock_folder):
    return WanPipeline.from_pretrained(stock_folder, text_encoder=None, vae=None)


@pytest.fixture
def pipe(stock):
    return MEVWanPipeline.from_pipe(stock)


@torch.no_grad()
def result(model, changes=None, scale=1.0, **options):
    weights = {name: model.get_parameter(name) + scale * change for name, change in (changes or {}).items()}
    return torch.func.functional_call(model, weights, CALL, options).sample


def pair(name, down="lora_A.weight", up="lora_B.weight"):
    return {f"{name}.{down}": DOWN, f"{name}.{up}": UP}


@pytest.mark.parametrize(
    ("tensors", "header", "scale"),
    [
        (pair("transformer.blocks.1.attn2.to_out.0"), {}, 1),
        (pair("transformer.blocks.1.attn2.to_out.0"), {"lora_config": {"r": 4, "lora_alpha": 12}}, 3),
        (
            pair("base_model.model.blocks.1.attn2.to_out.0"),
            {"lora_adapter_metadata": {"lora_alpha": 6, "use_rslora": True}},
            3,
        ),
        (
            pair("transformer.blocks.1.attn2.to_out.0"),
            {"lora_adapter_metadata": {"transformer.lora_alpha": 1, "transformer.alpha_pattern": {"to_out.0": 8}}},
            2,
        ),
        (pair("blocks.1.cross_attn.o", "lora_A.default.weight", "lora_B.default.weight"), {}, 1),
        (
            pair("lora_unet_blocks_1_cross_attn_o", "lora_down.weight", "lora_up.weight")
            | {"lora_unet_blocks_1_cross_attn_o.alpha": torch.tensor(2)},
            {},
            0.5,
        ),
    ],
    ids=["diffusers", "finetrainers", "peft", "alpha pattern", "DiffSynth", "musubi"],
)
def test_each_layout_adds_its_product(pipe, stock, tmp_path, tensors, header, scale):
    save_file(tensors, tmp_path / "style.safetensors", {key: json.dumps(value) for key, value in header.items()})
    pipe.load_lora_weights(tmp_path)
    assert relative_error(result(pipe.transformer), result(stock.transformer, {WEIGHT: UP @ DOWN}, scale)) < 1e-5


def test_a_lokr_adds_its_kronecker_product(pipe, stock):
    left, right = DOWN[:, :4].contiguous(), UP.view(16, 8)[:8]
    pipe.load_lora_weights({"blocks.1.cross_attn.o.lokr_w1": left, "blocks.1.cross_attn.o.lokr_w2": right})
    assert relative_error(result(pipe.transformer), result(stock.transformer, {WEIGHT: left.kron(right)})) < 1e-5


@pytest.mark.parametrize(
    ("call", "scale"),
    [
        (lambda pipe: None, 1),
        (lambda pipe: pipe.set_adapters("style", 0.5), 0.5),
        (lambda pipe: {"attention_kwargs": {"scale": 0.5}}, 0.5),
        (lambda pipe: pipe.disable_lora(), 0),
        (lambda pipe: pipe.delete_adapters("style"), 0),
        (lambda pipe: pipe.unload_lora_weights(), 0),
        (lambda pipe: (pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()), 0.5),
        (lambda pipe: (pipe.fuse_lora(), pipe.unfuse_lora(), pipe.unload_lora_weights()), 0),
    ],
)
def test_whole_tensor_differences_follow_diffusers_calls_and_spare_the_stock_model(pipe, stock, call, scale):
    untouched = result(stock.transformer)
    pipe.load_lora_weights(DISTILLED, "style")
    options = call(pipe)
    found = result(pipe.transformer, **options if isinstance(options, dict) else {})
    assert relative_error(found, result(stock.transformer, DISTILLED_CHANGES, scale)) < 1e-5
    assert torch.equal(result(stock.transformer), untouched)


def test_a_file_of_differences_alone_loads_and_unloads_exactly(pipe, stock):
    before = result(pipe.transformer)
    pipe.load_lora_weights({"diffusion_model.blocks.0.diff_m": TABLE})
    expected = result(stock.transformer, {"blocks.0.scale_shift_table": TABLE})
    assert relative_error(result(pipe.transformer), expected) < 1e-5
    pipe.unload_lora_weights()
    assert torch.equal(result(pipe.transformer), before)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"diffusion_model.blocks.1.cross_attn.o.dora_scale": VECTOR}, "nothing matches .*dora_scale"),
        (pair("text_encoder.block.0.q"), "nothing matches text_encoder"),
        ({"diffusion_model.blocks.0.self_attn.q.lora_up.weight": UP}, r"to_q\.lora_A is missing"),
        ({"diffusion_model.blocks.1.diff_m": VECTOR}, r"blocks\.1\.diff_m fits no tensor"),
        ({"diffusion_model.blocks.1.cross_attn.o.alpha": VECTOR}, r"to_out\.0: its alpha"),
        (pair("blocks.0.self_attn.q") | {"blocks.0.self_attn.q.lora_A.weight": VECTOR[0]}, r"its shape is \[\]"),
    ],
)
def test_a_file_that_cannot_be_applied_whole_is_refused_and_changes_nothing(pipe, more, message):
    before = result(pipe.transformer)
    with pytest.raises(InputError, match=message):
        pipe.load_lora_weights(DISTILLED | more)
    assert torch.equal(result(pipe.transformer), before)


@pytest.mark.parametrize(
    "settings",
    [{"lora_alpha": "high"}, {"lora_alpha": float("nan")}, {"alpha_pattern": ["to_q"]}, {"alpha_pattern": {"(": 1}}],
)
def test_settings_that_give_no_finite_alpha_are_refused(pipe, tmp_path, settings):
    save_file(pair("blocks.1.attn2.to_out.0"), tmp_path / "style.safetensors", {"lora_config": json.dumps(settings)})
    with pytest.raises(InputError, match=r"style\.safetensors: .* gives no finite number"):
        pipe.load_lora_weights(tmp_path)


def test_tensors_for_image_layers_that_the_model_lacks_are_left_out_with_a_line(pipe, stock, caplog):
    spare = pair("diffusion_model.blocks.0.cross_attn.k_img") | {"diffusion_model.img_emb.proj.0.diff": VECTOR}
    with pytest.raises(InputError, match="nothing matches"):
        pipe.load_lora_weights(spare)
    pipe.load_lora_weights(DISTILLED | spare)
    assert "3 of the LoRA's tensors are left out" in caplog.text
    assert relative_error(result(pipe.transformer), result(stock.transformer, DISTILLED_CHANGES)) < 1e-5


def test_from_wan_keeps_the_attention_back_end(stock):
    stock.transformer.set_attention_backend("_native_math")
    try:
        model = MEVWanPipeline.from_pipe(stock).transformer
        assert {processor._attention_backend for processor in model.attn_processors.values()} == {"_native_math"}
    finally:
        stock.transformer.set_attention_backend("native")  # diffusers also makes it the process's default
