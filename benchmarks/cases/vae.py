"""Wan's VAE on random weights, against diffusers' own calls in float32."""

import torch
from diffusers import AutoencoderKLWan

from mev_wan.diagnostics.bench import inputs
from mev_wan.diagnostics.bench.contest import Contender, Contest, Outputs, Workload
from mev_wan.diagnostics.bench.results import OURS, STOCK, Trial
from mev_wan.diagnostics.bench.rig import Rig
from mev_wan.models.vae import choose_decoder, encode_frames, to_pixels
from mev_wan.models.vae.wan import decoding_dtype


def decode(trial: Trial, rig: Rig) -> Contest:
    vae, latents = _random_vae(rig), inputs.latents(trial, rig).float()
    contenders = [
        Contender(STOCK, lambda: Workload(lambda: [vae.decode(latents).sample], vae.decoder)),
        Contender(OURS, lambda: Workload(lambda: [torch.cat([*choose_decoder(vae).pieces(latents)], 2)], vae.decoder)),
    ]
    dtype = str(decoding_dtype(vae, latents)).removeprefix("torch.")
    return Contest(contenders, STOCK, f"Stock is in float32, and ours chose {dtype}. Errors are against stock.")


def encode(trial: Trial, rig: Rig) -> Contest:
    vae = _random_vae(rig)
    frames = torch.randint(256, (1, trial.frames, trial.height, trial.width, 3), dtype=torch.uint8).numpy()

    def stock() -> Outputs:
        return [vae.encode(to_pixels(frames, rig.device)).latent_dist.mode()]

    contenders = [
        Contender(STOCK, lambda: Workload(stock, vae.encoder)),
        Contender(OURS, lambda: Workload(lambda: [encode_frames(vae, frames)], vae.encoder)),
    ]
    return Contest(contenders, STOCK, "Both are in float32. Errors are against stock.")


def _random_vae(rig: Rig) -> AutoencoderKLWan:
    """Its latents need no normalising, so that both sides take and give the same ones."""
    with rig.device:
        vae = AutoencoderKLWan(base_dim=rig.widths.vae, latents_mean=[0.0] * 16, latents_std=[1.0] * 16)
    return vae.eval().requires_grad_(False)
