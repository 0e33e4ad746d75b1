"""The faster encoder and decoder, against diffusers' own on the same weights."""

import numpy as np
import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import AutoencoderKLWan

from mev_wan.models.wan import vae as ours
from mev_wan.models.wan import vae_layers
from mev_wan.models.wan.vae_layers import FastCoder, is_plain
from tests.fixtures import relative_error

WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


def random_vae(**config):
    plain = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1, **plain, **config).eval().requires_grad_(False)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):  # ones would hide a gain that is skipped
            weight += 0.2 * torch.randn_like(weight)
    return vae


@pytest.mark.parametrize(("tiled", "winograd"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("config", [{}, WAN_2_2 | {"decoder_base_dim": 6}], ids=["2.1", "2.2"])
def test_both_ways_give_stock_s_results_and_leave_the_vae_as_it_was(config, tiled, winograd, monkeypatch):
    monkeypatch.setattr(vae_layers, "WINOGRAD_CHANNELS", 1 if winograd else 1000)
    monkeypatch.setattr(ours, "PIECE", 2)
    vae, latents = random_vae(**config).double(), torch.randn(2, 16, 3, 3, 2, dtype=torch.float64)
    if tiled:
        vae.enable_tiling(*[2 * vae.config.scale_factor_spatial] * 4)
    before = {name: (weight.clone(), weight.stride()) for name, weight in vae.state_dict().items()}
    expected = vae.decode(latents).sample
    assert is_plain(vae.decoder) and is_plain(vae.encoder)
    assert relative_error(ours.decode_pixels(vae, latents), expected) < 1e-6  # stock upsamples in float32

    frames = np.concatenate(list(ours.decode_in_pieces(vae, latents)), 1)
    assert np.abs(frames - (expected.movedim(1, -1).numpy() + 1) * 127.5).max() < 0.501
    mode = vae.encode(ours.to_pixels(frames).double()).latent_dist.mode()
    assert relative_error(ours.encode_frames(vae, frames), mode) < 1e-6
    assert before.keys() == vae.state_dict().keys()
    assert all(torch.equal(w, before[n][0]) and w.stride() == before[n][1] for n, w in vae.state_dict().items())


@pytest.mark.parametrize("offload", ["model", "sequential", "leaf_level", "block_level", "hook"])
def test_offloaded_and_hooked_vaes_decode_alike(offload, monkeypatch):
    monkeypatch.setattr(ours, "PIECE", 1)
    vae, latents, calls = random_vae(), torch.randn(1, 16, 2, 2, 2), []
    expected = ours.decode_latents(vae, latents).astype(int)
    if offload == "model":
        cpu_offload_with_hook(vae, "cpu")
    elif offload == "sequential":
        cpu_offload(vae, torch.device("cpu"))
    elif offload == "hook":
        vae.decoder.conv_out.register_forward_hook(lambda *_: calls.append(1))
    else:
        vae.enable_group_offload(torch.device("cpu"), offload_type=offload, num_blocks_per_group=1)
    assert is_plain(vae.decoder) == (offload == "model")
    assert np.abs(np.concatenate(list(ours.decode_in_pieces(vae, latents)), 1) - expected).max() <= 1
    assert len(calls) == 2 * (offload == "hook")


def test_a_failed_decode_puts_the_decoder_back(monkeypatch):
    vae = random_vae()
    decoder = vae.decoder
    monkeypatch.setattr(FastCoder, "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ours.decode_pixels(vae, torch.randn(1, 16, 1, 2, 2))
    assert vae.decoder is decoder


def test_bfloat16_is_used_on_a_gpu_only_where_its_error_allows(monkeypatch):
    vae, latents = random_vae(), torch.randn(1, 16, 3, 2, 2)
    vae.decoder.conv_out.weight *= 0.1
    exact = vae.decode(latents).sample
    assert ours.decoding_dtype(vae, latents) == torch.float32

    monkeypatch.setattr(ours, "working_dtype", lambda _: torch.bfloat16)
    pixels = ours.decode_pixels(vae, latents)
    assert pixels.dtype == torch.float32 and 45 < -10 * torch.log10((pixels - exact).square().mean() / 4) < 90
    with monkeypatch.context() as patch:
        patch.setenv("MEV_EXACT_DECODER", "1")
        assert relative_error(ours.decode_pixels(vae, latents), exact) < 1e-5

    vae.decoder.conv_out.weight *= 50  # and so the error
    assert relative_error(ours.decode_pixels(vae, latents), vae.decode(latents).sample) < 1e-4
