import gguf
import pytest
import torch
from diffusers import TorchAoConfig, WanTransformer3DModel
from safetensors.torch import save_file
from torchao.quantization import Int8WeightOnlyConfig

from mev_wan import InputError, MEVWanPipeline, MEVWanTransformer3DModel, generate
from mev_wan.data import read_video
from mev_wan.generation.record import read_record
from mev_wan.models.adapters.branch import is_quantised
from mev_wan.models.adapters.styles import original_name
from mev_wan.models.adapters.weights import adapter_parameters
from tests.fixtures import random_events, relative_error, stock_transformer
from tests.models.wan.test_conditioning import SMALL, TIMELINE, sample, with_adapter


@pytest.fixture(scope="module")
def exact(stock_folder, tmp_path_factory):
    """An adapter's folder, and its latents on the unquantised base."""
    pipe, folder = with_adapter(MEVWanPipeline.from_pretrained(stock_folder)), tmp_path_factory.mktemp("adapter")
    pipe.save_event_adapter(folder)
    return folder, sample(pipe, TIMELINE, output_type="latent")


def check(pipe, exact):
    assert is_quantised(pipe.transformer.blocks[0].attn2.to_q.weight)
    without = relative_error(sample(pipe, TIMELINE, output_type="latent"), exact[1])
    pipe.load_event_adapter(exact[0])
    assert 1e-6 < relative_error(sample(pipe, TIMELINE, output_type="latent"), exact[1]) < without / 5

    events, times = random_events()
    inputs = torch.randn(2, 16, 6, 2, 4), torch.tensor([500.0, 20.0]), torch.randn(2, 7, 24)
    pipe.transformer(*inputs, events=events, frame_times=times).sample.square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in adapter_parameters(pipe.transformer).values())


def test_an_adapter_samples_and_learns_over_torchaos_int8(stock_folder, exact):
    config = TorchAoConfig(Int8WeightOnlyConfig())
    model = WanTransformer3DModel.from_pretrained(
        stock_folder / "transformer", quantization_config=config, dtype=torch.float32
    )
    pipe = MEVWanPipeline.from_pretrained(stock_folder, transformer=model)
    check(pipe, exact)
    with pytest.raises(InputError, match="add it before quantising"):
        pipe.transformer.add_event_branch("paper")


def test_a_gguf_file_takes_the_transformers_place(stock_folder, exact, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "q8.gguf", "wan")
    for name, weight in stock_transformer().state_dict().items():
        if name.startswith("blocks.") and weight.ndim == 2 and weight.shape[1] % 32 == 0:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    check(MEVWanPipeline.from_pretrained(stock_folder, transformer=tmp_path / "q8.gguf"), exact)

    lora = {f"blocks.0.self_attn.v.lora_{n}.weight": torch.randn(size) for n, size in (("A", (2, 32)), ("B", (32, 2)))}
    results = []
    for options in ({}, {"transformer": tmp_path / "q8.gguf"}):
        pipe = MEVWanPipeline.from_pretrained(stock_folder, **options)
        without = sample(pipe, TIMELINE, output_type="latent")
        pipe.load_lora_weights(lora)
        results.append(sample(pipe, TIMELINE, output_type="latent"))
    assert relative_error(*results) < relative_error(results[1], without) / 5


def test_generate_takes_a_single_file_and_refuses_one_that_does_not_fit(stock_folder, tmp_path):
    for name, weights in {"same": stock_transformer(), "short": stock_transformer(num_layers=1)}.items():
        save_file(weights.state_dict(), tmp_path / f"{name}.safetensors")
    options = {"model": stock_folder, **SMALL}
    single = generate(TIMELINE, tmp_path / "a.mp4", transformer=tmp_path / "same.safetensors", **options)
    assert relative_error(read_video(single), read_video(generate(TIMELINE, tmp_path / "b.mp4", **options))) < 0.02
    assert "transformer" in read_record(tmp_path / "a.json").made_from
    (tmp_path / "text.gguf").write_text("not weights")
    for name in ("short.safetensors", "text.gguf", "absent.gguf"):
        with pytest.raises(InputError, match=name):
            generate(TIMELINE, tmp_path / "c.mp4", transformer=tmp_path / name, **options)


def original_weights(model):
    names = {"image_embedder.pos_embed": "img_emb.emb_pos"}
    return {names.get(original_name(name), original_name(name)): w for name, w in model.state_dict().items()}


def load_file_of(weights, model, folder):
    model.save_config(folder)
    save_file(weights, folder / "wan.safetensors")
    return MEVWanTransformer3DModel.from_single_file(folder / "wan.safetensors", config=str(folder))


@pytest.mark.parametrize(("prefix", "key"), [("", "scale_weight"), ("model.diffusion_model.", "weight_scale")])
def test_scaled_float8_weights_are_multiplied_out(tmp_path, prefix, key):
    model = stock_transformer()
    weights = original_weights(model) | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for name in [name for name, weight in weights.items() if weight.ndim == 2 and "blocks" in name]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights |= {name.replace("weight", key): scale, name.replace("weight", "scale_input"): torch.ones(1)}
    weights = {prefix + name: weight for name, weight in weights.items()}
    loaded = load_file_of(weights | ({"vae.conv1.bias": torch.ones(1)} if prefix else {}), model, tmp_path).state_dict()
    errors = [relative_error(loaded[name], weight) for name, weight in model.state_dict().items()]
    assert 0.01 < max(errors) < 0.04  # three bits of mantissa


def test_flf2vs_position_embedding_is_loaded(tmp_path):
    model = stock_transformer(image_dim=8, added_kv_proj_dim=32, pos_embed_seq_len=6)
    torch.nn.init.normal_(model.condition_embedder.image_embedder.pos_embed)
    torch.testing.assert_close(load_file_of(original_weights(model), model, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"lora_up.weight": torch.ones(1)}, "it is a LoRA"),
        ({"weight_scale": torch.ones(32, 2)}, "quantised in a way"),
        ({"other": torch.ones(1)}, "no place for 1 of its weights"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, more, message):
    model, more = stock_transformer(), {f"blocks.0.self_attn.q.{key}": weight for key, weight in more.items()}
    with pytest.raises(InputError, match=message):
        load_file_of(original_weights(model) | more, model, tmp_path)
