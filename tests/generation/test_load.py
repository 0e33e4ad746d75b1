import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mev_wan import Event, InputError, MEVWanPipeline, Timeline
from mev_wan.generation.load import load_setup
from mev_wan.generation.options import Runtime, Setup
from mev_wan.generation.run import sample_frames
from mev_wan.models.adapters.settings import StyleLora
from mev_wan.models.offload import is_hooked
from tests.models.wan.test_sparse_checkpoints import write_folder

TIMELINE = Timeline("a ball", [Event("the red ball moves left", 0, 1), Event("the blue ball moves up", 1, 2)])
NANO = Setup(model="nano", adapter="nano")
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
DOWN, UP = torch.linspace(-1, 1, 256).view(2, 128), torch.linspace(0, 0.1, 256).view(128, 2)


def lora_file(folder, layer="transformer.blocks.1.attn1.to_v", down=DOWN):
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": UP}, folder / "style.safetensors")
    return str(folder / "style.safetensors")


def frames(pipe, copies=1, **changes):
    asked = TIMELINE, {"num_frames": 9, "num_inference_steps": 1, "seed": 0} | changes
    return [dict(sample_frames(pipe, [asked]))[0].astype(int) for _ in range(copies)][-1]


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_each_offload_gives_the_same_frames(tmp_path, device):
    setup = Setup(model="nano", adapter="nano", loras=[StyleLora(path=lora_file(tmp_path))])
    asked = {"height": 16, "width": 272, "num_frames": 33, "preset": "fast", "vae_tiling": True}
    copies, tolerance = (2, 2) if device == "cuda" else (1, 0.01)
    expected = frames(load_setup(setup, Runtime(device=device)), **asked)
    for mode in ("text", "model", "group", "sequential"):
        pipe = load_setup(setup, Runtime(device=device, offload=mode))
        assert np.abs(frames(pipe, copies, **asked) - expected).mean() < tolerance, mode
        assert pipe._execution_device.type == device
        assert mode == "text" or not any(weight.is_cuda for weight in pipe.transformer.blocks.parameters()), mode


@pytest.mark.parametrize(
    "layer", ["transformer.blocks.1.attn1.to_v", "blocks.1.attn1.to_v", "diffusion_model.blocks.1.self_attn.v"]
)
def test_a_style_lora_adds_its_scaled_product_beside_the_adapter(tmp_path, layer):
    styled = load_setup(
        Setup(model="nano", adapter="nano", loras=[StyleLora.parse(f"{lora_file(tmp_path, layer)}:0.5")]),
        Runtime(device="cpu"),
    )
    by_hand = load_setup(NANO, Runtime(device="cpu"))
    without = frames(by_hand)
    by_hand.transformer.blocks[1].attn1.to_v.weight.data += 0.5 * UP @ DOWN
    assert np.abs(frames(styled) - (expected := frames(by_hand))).mean() < 0.01 < np.abs(without - expected).mean()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer": "transformer.blocks.29.attn1.to_v"}, "nothing matches"),
        ({"down": torch.ones(2, 1536)}, "1536 channels, not 128"),
        ({"down": DOWN / 0}, "not finite"),
        ({"layer": "lora_unet_mid_block_proj"}, "not a LoRA for this model"),
    ],
)
def test_a_lora_that_does_not_fit_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=rf"style\.safetensors: .*{cause}"):
        load_setup(
            Setup(model="nano", adapter="nano", loras=[StyleLora(path=lora_file(tmp_path, **changes))]),
            Runtime(device="cpu"),
        )


@pytest.mark.parametrize("source", ["folder", "file", "saved", "sparse"])
def test_weights_go_straight_to_their_device(stock_folder, tmp_path, source):
    """The meta device stands in for a GPU."""
    folder, parts = stock_folder, {}
    if source == "file":
        parts["transformer"] = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    elif source == "saved":
        MEVWanPipeline.from_pretrained(stock_folder).save_pretrained(folder := tmp_path)
    elif source == "sparse":
        folder = write_folder(stock_folder, tmp_path / "model", "vsa")
    devices = dict.fromkeys(("text_encoder", "transformer"), torch.device("meta"))
    pipe = MEVWanPipeline.from_pretrained(folder, devices, dtype=torch.bfloat16, **parts)
    for model in (pipe.text_encoder, pipe.transformer):
        assert {weight.device.type for weight in model.parameters()} == {"meta"}
        assert not is_hooked(model)
    assert pipe.transformer.blocks[0].attn1.to_q.weight.dtype == pipe.text_encoder.dtype == torch.bfloat16
    assert (pipe.vae.device.type, pipe.folder.path) == ("cpu", folder)
