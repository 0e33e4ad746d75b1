"""The tiny decoders, against a naive one that takes a single frame at a time, on random weights."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file

from mev_wan import InputError
from mev_wan.models.decoder_file import check_decoder_file
from mev_wan.models.vae import choose_decoder, tiny
from tests.fixtures import relative_error

WAN_2_2 = {
    "z_dim": 48,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.5] * 48,
    "latents_std": [2.0] * 48,
}


def random_weights(channels=16, patch=1, first_growth=1):
    convs = {"1": (256, channels, 3), "22": (3 * patch**2, 64, 3)}
    for first, width, growth, following in ((3, 256, first_growth, 128), (9, 128, 2, 64), (15, 64, 2, 64)):
        for block in range(first, first + 3):
            convs |= {f"{block}.conv.{n}": (width, width if n else 2 * width, 3) for n in (0, 2, 4)}
        convs |= {f"{first + 4}.conv": (growth * width, width, 1), f"{first + 5}": (following, width, 3)}
    weights = {"encoder.0.bias": torch.zeros(64)}
    for name, (outputs, inputs, size) in convs.items():
        weights[f"decoder.{name}.weight"] = torch.randn(outputs, inputs, size, size) * 0.7 / (size * inputs**0.5)
        if size == 3 and name not in ("8", "14", "20"):
            weights[f"decoder.{name}.bias"] = 0.1 * torch.randn(outputs) + 0.5 * (name == "22")
    return {name: weight.half() for name, weight in weights.items()}


def naive(weights, latents, patch):
    weights = {name.removeprefix("decoder."): weight.double() for name, weight in weights.items()}

    def conv(name, x):
        return F.conv2d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding="same")

    frames = [conv(1, 3 * torch.tanh(z / 3)).relu() for z in latents.double().unbind(2)]
    for first, growth in ((3, 1), (9, 2), (15, 2)):
        for block in range(first, first + 3):
            updates = [torch.cat(pair, 1) for pair in zip(frames, [0 * frames[0], *frames], strict=False)]
            updates = [conv(f"{block}.conv.2", conv(f"{block}.conv.0", x).relu()).relu() for x in updates]
            frames = [(conv(f"{block}.conv.4", update) + x).relu() for update, x in zip(updates, frames, strict=True)]
        grown = [conv(f"{first + 4}.conv", F.interpolate(x, scale_factor=2)).split(x.shape[1], 1) for x in frames]
        frames = [conv(first + 5, x) for successors in grown for x in successors[-growth:]]
    return torch.stack([F.pixel_shuffle(conv(22, x.relu()), patch).clamp(0, 1) * 2 - 1 for x in frames[3:]], 2)


def saved(path, weights):
    save_file(weights, path)
    return path


@pytest.fixture(scope="module")
def weights():
    return random_weights(first_growth=2)


@pytest.mark.parametrize("name", ["taew2_1", "LightTAEW2_1 (1)", "taew2_2"])
def test_pieces_join_to_the_naive_result(name, weights, tmp_path):
    vae, patch = AutoencoderKLWan(base_dim=2, num_res_blocks=1, **(WAN_2_2 if name == "taew2_2" else {})), 1
    if name == "taew2_2":
        weights, patch = random_weights(48, 2), 2
    latents = read = torch.randn(2, vae.config.z_dim, 4, 1, 2)
    if "Light" in name:
        mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
        read = latents * std + mean
    decoder = choose_decoder(vae, tiled=True, file=saved(tmp_path / f"{name}.safetensors", weights))
    pieces = list(decoder.pieces(latents))
    assert [piece.shape[2] for piece in pieces] == [9, 4] and not decoder.tiled
    assert relative_error(torch.cat(pieces, 2), naive(weights, read, patch)) < 1e-5


def test_out_of_memory_it_goes_straight_to_the_cpu(weights, tmp_path, monkeypatch):
    vae, latents = AutoencoderKLWan(base_dim=2, num_res_blocks=1), torch.randn(1, 16, 1, 1, 1)
    decoder = choose_decoder(vae, file=saved(tmp_path / "taew2_1.safetensors", weights))
    monkeypatch.setattr(tiny, "get_module_execution_device", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert relative_error(next(decoder.pieces(latents)), naive(weights, latents, 1)) < 1e-5
    assert not decoder.tiled


def test_a_file_that_does_not_fit_is_refused_with_its_cause(weights, tmp_path):
    good = saved(tmp_path / "taew2_1.safetensors", weights)
    for name in ("taehv.safetensors", "taew2_1_light.safetensors", "taew2_1.pth"):
        (tmp_path / name).symlink_to(good)
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:100_000])
    saved(tmp_path / "taew2_1_super.safetensors", {"decoder.0.weight": torch.zeros(512, 16, 1, 1)})
    for name, config, cause in [
        ("taew2_1.safetensors", WAN_2_2, "for another VAE; this model takes taew2_2"),
        ("taew2_1.safetensors", {"patch_size": 2}, "this model has another"),  # nano's
        ("taehv.safetensors", {}, "only the published name"),
        ("taew2_1_light.safetensors", {}, "only the published name"),
        ("taew2_1.pth", {}, "not a .safetensors file"),
        ("cut.safetensors", {}, "truncated"),
        ("absent.safetensors", {}, "no such file"),
        ("taew2_1_super.safetensors", {}, "not those of a tiny decoder"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            check_decoder_file(tmp_path / name, config)
    check = f"check_decoder_file(Path({str(good)!r}), {{}}) or 'torch' in sys.modules"
    script = f"import sys; from mev_wan.models.decoder_file import *; sys.exit({check})"
    subprocess.run([sys.executable, "-c", script], check=True)
