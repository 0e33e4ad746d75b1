"""Wan2.1-14B and Wan2.2-5B: at full size without weights, and narrow with their real strides and channels."""

import pytest
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel

from mev_wan import Event, InputError, MEVWanPipeline, MEVWanTransformer3DModel, Timeline
from mev_wan.data import read_video
from mev_wan.models.adapters.settings import AdapterDesign
from mev_wan.models.adapters.weights import adapter_parameters, add_adapter
from mev_wan.models.folder import ModelFolder
from mev_wan.models.vae import decode_latents, encode_frames
from mev_wan.nn import EventCondition
from tests.fixtures import edit_json, random_events, relative_error, stock_transformer

# From diffusers' scripts/convert_wan_to_diffusers.py. All other keys are its classes' defaults.
TRANSFORMERS = {
    "14B": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40, "in_channels": 16, "out_channels": 16},
    "5B": {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48},
}
WAN22_VAE = {"z_dim": 48, "in_channels": 12, "out_channels": 12, "patch_size": 2, "is_residual": True}
LATENTS = {"14B": (16, 21, 90, 160), "5B": (48, 31, 44, 80)}  # 720×1280×81 and 704×1280×121
SMALL = {"height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 2}
TIMELINE = Timeline("a hill", [Event("it crawls out", 0, 0.2), Event("it stretches", 0.2, 0.55)])


@pytest.fixture(scope="module", params=["14B", "5B"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def folder(size, stock_folder, tmp_path_factory):
    """As many heads and channels as the real one."""
    narrow = {"attention_head_dim": 6, "ffn_dim": 16, "num_layers": 1}
    parts = {"transformer": stock_transformer(**TRANSFORMERS[size] | narrow)}
    if size == "5B":
        statistics = {"latents_mean": torch.randn(48).tolist(), "latents_std": (torch.rand(48) + 0.5).tolist()}
        widths = {"base_dim": 4, "decoder_base_dim": 8, "num_res_blocks": 1}
        parts["vae"] = AutoencoderKLWan(**WAN22_VAE, **statistics, **widths, scale_factor_spatial=16)
    folder = tmp_path_factory.mktemp("models") / size
    WanPipeline.from_pretrained(stock_folder, **parts).save_pretrained(folder)
    edit_json(folder / "model_index.json", expand_timesteps=size == "5B")
    return folder


def test_the_full_size_model_has_the_right_shapes(size):
    config, (_, frames, rows, columns) = TRANSFORMERS[size], LATENTS[size]
    with torch.device("meta"):
        model = MEVWanTransformer3DModel.from_wan(WanTransformer3DModel(**config), event_preset=None)
        assert model.num_parameters() / 1e9 == pytest.approx({"14B": 14.29, "5B": 5.0}[size], abs=0.01)
        add_adapter(model, AdapterDesign())
        events = EventCondition(torch.empty(1, 5, 40, 4096), torch.ones(1, 5, 40).bool(), torch.empty(1, 5, 2))
        timestep = torch.empty((1, frames * rows * columns // 4) if size == "5B" else 1)
        text = torch.empty(1, 512, 4096, requires_grad=True)  # so that its padding is not looked for
        latents = torch.empty(1, *LATENTS[size])
        weights = sum(weight.numel() for weight in adapter_parameters(model).values())
        del model.blocks[1:]  # all are alike
        assert (
            model(latents, timestep, text, events=events, frame_times=torch.empty(1, frames))[0].shape == latents.shape
        )
    dim = config["num_attention_heads"] * 128
    branch, lora = 4 * 8 * 2 * dim + 1, 32 * (8 * 2 * dim + 2 * (dim + config["ffn_dim"]))
    assert weights == config["num_layers"] * (branch + lora)


def test_the_transformer_is_stock_at_a_zero_gate(size, folder):
    stock = WanTransformer3DModel.from_pretrained(folder / "transformer")
    model, (events, times) = MEVWanTransformer3DModel.from_wan(stock, "paper"), random_events()
    timestep = 1000 * torch.rand((2, 6 * 2) if size == "5B" else 2)
    arguments = torch.randn(2, LATENTS[size][0], 6, 2, 4), timestep, torch.randn(2, 7, 24)
    for gate in (0, 1):
        model.blocks[0].event_attn.gate.data.fill_(gate)
        error = relative_error(model(*arguments, events=events, frame_times=times).sample, stock(*arguments).sample)
        assert error > 0.01 if gate else error < 1e-5


def test_the_pipeline_is_stock_on_a_plain_prompt_and_takes_a_timeline(size, folder):
    def sample(pipe, prompt):
        return pipe(prompt, generator=torch.Generator().manual_seed(0), output_type="pt", **SMALL).frames

    pipe = MEVWanPipeline.from_pretrained(folder)
    assert pipe.config.expand_timesteps == (size == "5B")
    expected, timed = sample(WanPipeline.from_pretrained(folder), "a hill"), sample(pipe, TIMELINE)
    assert relative_error(sample(pipe, "a hill"), expected) < 1e-5
    assert timed.shape == expected.shape == (1, 9, 3, 32, 64)
    assert relative_error(timed, expected) > 1e-4
    with pytest.raises(InputError, match=f"height must be a multiple of {32 if size == '5B' else 16}"):
        pipe(TIMELINE, height=40)


@torch.no_grad()
def test_latents_are_those_of_the_stock_vae(size, folder):
    vae = AutoencoderKLWan.from_pretrained(folder / "vae")
    frames = torch.randint(256, (1, 9, 32, 64, 3), dtype=torch.uint8)
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
    mode = vae.encode(frames.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mode()
    latents = encode_frames(vae, frames.numpy())
    assert latents.shape[1:] == {"14B": (16, 3, 4, 8), "5B": (48, 3, 2, 4)}[size]
    assert relative_error(latents, (mode - mean) / std) < 1e-5
    expected = (vae.decode(mode).sample.permute(0, 2, 3, 4, 1) + 1) * 127.5
    assert (torch.from_numpy(decode_latents(vae, latents)) - expected).abs().max() < 0.51


def test_prepare_train_and_generate(folder, toy_release, cli, tmp_path):
    cache, run, shape = tmp_path / "cache", tmp_path / "run", ("--height=32", "--width=64", "--num-frames=9")
    notes, timeline = toy_release / "annotations" / "mev.json", "examples/ball.yaml"
    quick = "trainer.max_steps=1", "data.batch_size=1", "data.num_workers=0", "samples.every=1", "samples.steps=1"
    for words in (
        ("prepare", notes, "--videos", toy_release, "--model", folder, "--out", cache, "--longest-only", *shape),
        ("train", "nano", f"cache={cache}", f"out={run}", "samples.count=1", *quick),
        (
            "generate",
            timeline,
            "--model",
            folder,
            "--adapter",
            run / "adapter",
            "--steps=1",
            *shape,
            "--out",
            run / "a.mp4",
        ),
    ):
        status, printed = cli(*words)
        assert status == 0, printed.err
    assert read_video(run / "a.mp4", fps=ModelFolder.find(folder).info.sampling.fps).shape == (9, 32, 64, 3)


def test_the_default_size_and_rate_are_the_models_own(size, folder):
    expected = {"14B": (480, 832, 81, 16), "5B": (704, 1280, 121, 24)}[size]
    for model in (ModelFolder.find(folder), MEVWanPipeline.from_pipe(WanPipeline.from_pretrained(folder))):
        settings = model.info.sampling
        assert (*settings.size, settings.num_frames, settings.fps) == expected
