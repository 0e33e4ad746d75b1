"""The faster encoder and decoder, against diffusers' own on the same weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import AutoencoderKLWan

from mev_wan.errors import DivergenceError
from mev_wan.models.vae import choose_decoder, decode_latents, encode_frames, layers, to_frames, to_pixels, wan
from mev_wan.models.vae.decoder import wants_float16
from mev_wan.models.vae.layers import Coder, is_plain
from tests.fixtures import relative_error

WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


def random_vae(**config):
    plain = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1, **plain, **config).eval().requires_grad_(False)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):  # ones would hide a gain that is skipped
            weight += 0.2 * torch.randn_like(weight)
    return vae


def decode(vae, latents, **choice):
    return torch.cat(list(choose_decoder(vae, **choice).pieces(latents)), 2)


@pytest.mark.parametrize(("tiled", "winograd"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("config", [{}, WAN_2_2 | {"decoder_base_dim": 6}], ids=["2.1", "2.2"])
def test_both_ways_give_stock_s_results_and_leave_the_vae_as_it_was(config, tiled, winograd, monkeypatch):
    monkeypatch.setattr(layers, "WINOGRAD_CHANNELS", 1 if winograd else 1000)
    monkeypatch.setattr(wan, "TILED_PIECE" if tiled else "PIECE", 2)
    vae, latents = random_vae(**config).double(), torch.randn(2, 16, 3, 5, 4, dtype=torch.float64)
    if tiled:
        vae.enable_tiling(*(size * vae.config.scale_factor_spatial for size in (4, 3, 2, 2)))
    before = {name: (weight.clone(), weight.stride()) for name, weight in vae.state_dict().items()}
    attributes = [set(vars(module)) for module in vae.modules()]
    pieces = list(choose_decoder(vae).pieces(latents))
    frames = to_frames(torch.cat(pieces, 2))
    encoded = encode_frames(vae, frames)
    assert attributes == [set(vars(module)) for module in vae.modules()]
    assert all(torch.equal(w, before[n][0]) and w.stride() == before[n][1] for n, w in vae.state_dict().items())

    expected = vae.decode(latents).sample
    assert is_plain(vae.decoder) and is_plain(vae.encoder) and [piece.shape[2] for piece in pieces] == [5, 4]
    assert relative_error(torch.cat(pieces, 2), expected) < 1e-6  # stock upsamples in float32
    assert abs(frames - (expected.movedim(1, -1).numpy() + 1) * 127.5).max() < 0.501
    assert relative_error(encoded, vae.encode(to_pixels(frames).double()).latent_dist.mode()) < 1e-6


@pytest.mark.parametrize("offload", ["model", "sequential", "leaf_level", "block_level", "hook", "slices"])
def test_offloaded_and_hooked_vaes_give_stock_s_results(offload, monkeypatch):
    monkeypatch.setattr(wan, "PIECE", 1)
    vae, latents, calls = random_vae(**WAN_2_2), torch.randn(2, 16, 3, 2, 2), []
    pixels = vae.decode(latents).sample
    mode = vae.encode(to_pixels(to_frames(pixels))).latent_dist.mode()
    if offload == "model":
        cpu_offload_with_hook(vae, "cpu")
        monkeypatch.setattr(vae._hf_hook, "pre_forward", calls.append)
    elif offload == "sequential":
        cpu_offload(vae, torch.device("cpu"))
    elif offload == "hook":
        vae.decoder.conv_out.register_forward_hook(lambda *_: calls.append(1))
    elif offload == "slices":
        vae.enable_slicing()
    else:
        vae.enable_group_offload(torch.device("cpu"), offload_type=offload, num_blocks_per_group=1)
    assert is_plain(vae.decoder) == (offload in ("model", "slices"))
    assert relative_error(decode(vae, latents), pixels) < 1e-5
    assert len(calls) == 3 * (offload in ("model", "hook"))
    assert relative_error(encode_frames(vae, to_frames(pixels)), mode) < 1e-5


def test_threads_that_share_a_vae_each_get_their_own_video(monkeypatch):
    monkeypatch.setattr(wan, "PIECE", 1)
    vae, videos = random_vae().requires_grad_(), torch.randn(4, 1, 16, 3, 2, 2)
    with torch.inference_mode():
        streams = [choose_decoder(vae).pieces(video) for video in videos]
        firsts = [next(stream) for stream in streams]
    with ThreadPoolExecutor(4) as threads:
        for video, first, rest in zip(videos, firsts, list(threads.map(list, streams)), strict=True):
            pixels = torch.cat([first, *rest], 2)
            assert not pixels.requires_grad and relative_error(pixels, vae.decode(video).sample.detach()) < 1e-5


@pytest.mark.parametrize("failing", [{2}, {2, 3}])
def test_a_decoder_that_runs_out_of_memory_goes_on_and_yields_each_frame_once(failing, monkeypatch):
    monkeypatch.setattr(wan, "PIECE", 1)
    vae, latents, networks, run = random_vae(), torch.randn(1, 16, 3, 2, 3), [], Coder.__call__
    vae.tile_sample_min_width = vae.tile_sample_stride_width = 16
    whole, tiled = decode(vae, latents), decode(vae, latents, tiled=True)

    def short_of_memory(coder, *arguments):
        networks.append(coder.network)
        if len(networks) in failing:
            raise torch.OutOfMemoryError
        return run(coder, *arguments)

    monkeypatch.setattr(Coder, "__call__", short_of_memory)
    decoder = choose_decoder(vae)
    assert not decoder.tiled and not torch.allclose(whole, tiled)
    assert torch.equal(torch.cat(list(decoder.pieces(latents)), 2), torch.cat([whole[:, :, :1], tiled[:, :, 1:]], 2))
    assert decoder.tiled and not vae.use_tiling
    assert (networks[-1] is vae.decoder) == (len(failing) == 1)

    failing = range(1000)
    with pytest.raises(torch.OutOfMemoryError):
        decode(vae, latents)


def test_latents_or_pixels_that_are_not_finite_are_an_error():
    vae = random_vae()
    vae.decoder.conv_out.bias += torch.inf
    for value, cause in ((torch.inf, "sampling"), (0.0, "even in float32")):
        with pytest.raises(DivergenceError, match=cause):
            decode_latents(vae, torch.full((1, 16, 1, 2, 2), value))


def psnr(pixels, expected):
    return -10 * torch.log10((pixels - expected).square().mean() / 4)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(wan, "wants_float16", lambda _: True)
    monkeypatch.setattr(layers, "WINOGRAD_CHANNELS", 8)


def test_only_a_gpu_wants_float16_and_it_can_be_refused(monkeypatch):
    assert wants_float16(torch.device("cuda")) and not wants_float16(torch.device("cpu"))
    monkeypatch.setenv("MEV_EXACT_DECODER", "1")
    assert not wants_float16(torch.device("cuda"))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_float16_is_used_only_where_its_error_allows(caplog):
    vae, latents = random_vae(), torch.randn(1, 16, 3, 2, 2)
    pixels = decode(vae, latents)
    assert pixels.dtype == torch.float32 and 55 < psnr(pixels, vae.decode(latents).sample) < 90
    for factor in (100, 1e5):  # too large an error, and an overflow
        vae.decoder.conv_out.weight *= factor
        assert wan.decoding_dtype(vae, latents) == torch.float32
    assert not caplog.text


@pytest.mark.usefixtures("as_on_a_gpu")
def test_after_an_overflow_the_remaining_frames_come_from_float32(caplog):
    vae, latents = random_vae(), torch.randn(1, 16, 5, 2, 2)
    latents[:, :, 3] *= 1e6
    pixels, expected = decode(vae, latents), vae.decode(latents).sample
    assert 55 < psnr(pixels[:, :, :9], expected[:, :, :9]) < 90 < psnr(pixels[:, :, 9:], expected[:, :, 9:])
    assert caplog.text.count("overflowed") == 1


@pytest.mark.usefixtures("first_use_checks")
@pytest.mark.parametrize("config", [{}, WAN_2_2], ids=["2.1", "2.2"])
def test_the_layers_give_stock_s_results_through_the_kernel(config, monkeypatch, caplog):
    from mev_kernels import first_use
    from mev_kernels.vae import kernel, op

    monkeypatch.setattr(layers, "WINOGRAD_CHANNELS", 8)
    monkeypatch.setattr(first_use, "_compare", lambda *_: None)  # slow in the interpreter, and tested with the op
    monkeypatch.setattr(kernel, "_ELEMENTS", 8192)
    monkeypatch.delattr(op, "_portable")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vae = random_vae(dim_mult=[1, 1], temperal_downsample=[True], decoder_base_dim=8, **config).to(device)
    latents = torch.randn(2, 16, 2, 1, 3, device=device)
    half = torch.cat(list(wan.WanDecoder(vae, dtype=torch.float16).pieces(latents)), 2)
    assert psnr(half, vae.decode(latents).sample) > 55


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_caller_s_autocast_only_costs_precision():
    vae, latents = random_vae(), torch.randn(1, 16, 2, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        pixels = decode(vae, latents)
    assert psnr(pixels, vae.decode(latents).sample) > 35
