"""nano's VAE: Wan's class and strides, taught to keep a ball's colour and motion.

On plain MSE a VAE this small collapses to the background or merges red with green. So its latents are anchored to the
principal components of 4×8×8 patches, and differences between colour channels weigh extra.
"""

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from mev_wan.models.vae import to_pixels
from mev_wan.toy import world
from mev_wan.toy.nano.optimise import minimise

CHANNELS = 16
BATCH_SIZE = 8
LATENT_NOISE = 0.15  # so that the decoder forgives a sampler's small errors


def train_vae(steps: int, rng: np.random.Generator) -> AutoencoderKLWan:
    vae = AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        patch_size=2,  # a quarter of the convolutions' work; the stride is still 4×8×8
        in_channels=12,
        out_channels=12,
    )
    sample = _random_clips(256, rng)
    patches = _patches(sample).flatten(0, -2)
    centre = patches.mean(0)
    variances, axes = torch.linalg.eigh(torch.cov(patches.T))
    whitening = axes[:, -CHANNELS:] / variances[-CHANNELS:].sqrt()

    def loss_at(step: int) -> Tensor:
        # Short clips are cheaper; whole ones teach the causal convolutions their steady state.
        clips = _random_clips(BATCH_SIZE, rng)[:, :, : world.NUM_FRAMES if step % 4 == 0 else 17]
        codes = ((_patches(clips) - centre) @ whitening).movedim(-1, 1)
        with torch.autocast("cpu", torch.bfloat16):
            latents = _encode(vae, clips).float()
            source = codes if step < steps // 3 else latents  # the two halves learn apart, then end to end
            error = _decode(vae, source + LATENT_NOISE * torch.randn_like(source)).float() - clips
        colour_error = error - error.mean(1, keepdim=True)
        return mse_loss(latents, codes) + 50 * error.square().mean() + 100 * colour_error.square().mean()

    minimise("nano: VAE", vae, loss_at, steps, learning_rate=3e-3)
    with torch.no_grad():
        latents = _encode(vae, sample)
    vae.register_to_config(
        latents_mean=reduce(latents, "b c f h w -> c", "mean").tolist(), latents_std=latents.std((0, 2, 3, 4)).tolist()
    )
    return vae.eval()


def _random_clips(count: int, rng: np.random.Generator) -> Tensor:
    return to_pixels(np.stack([world.render(world.random_timeline(rng), rng) for _ in range(count)]))


def _patches(clips: Tensor) -> Tensor:
    """The pixels that each latent stands for. Latent frame 0 holds the first frame alone."""
    padded = torch.cat([clips[:, :, :1].expand(-1, -1, 3, -1, -1), clips], 2)
    return rearrange(padded, "b c (f t) (h y) (w x) -> b f h w (c t y x)", t=4, y=8, x=8)


def _encode(vae: AutoencoderKLWan, clips: Tensor) -> Tensor:
    return vae.quant_conv(_run_causal(vae.encoder, patchify(clips, vae.config.patch_size)))[:, :CHANNELS]


def _decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Without `decode`'s clamp, which would stop the gradient of every pixel outside [−1, 1]."""
    return unpatchify(_run_causal(vae.decoder, vae.post_quant_conv(latents)), vae.config.patch_size)


def _run_causal(half: nn.Module, video: Tensor) -> Tensor:
    """The first frame, then all the rest at once: the same result as diffusers' loop over chunks, in fewer calls."""
    cache = [None] * sum(isinstance(module, nn.Conv3d) for module in half.modules())
    video = video.contiguous(memory_format=torch.channels_last_3d)
    return torch.cat([half(part, feat_cache=cache, feat_idx=[0]) for part in (video[:, :, :1], video[:, :, 1:])], 2)
