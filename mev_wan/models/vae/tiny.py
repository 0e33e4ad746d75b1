"""The published tiny decoders of Wan's latents: madebyollin's taew2_1 and taew2_2, and lightx2v's versions of them."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.utils.torch_utils import get_module_execution_device
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from mev_wan.models.decoder_file import check_decoder_file
from mev_wan.models.vae.decoder import PIECE, Decoder, latent_statistics, wants_float16
from mev_wan.models.vae.layers import channels_last, fold_upsampling

STAGES = {3: 1, 9: 2, 15: 2}  # how much time grows in each, by the number of its first layer in the file


class TinyDecoder(Decoder):
    """Three stages of 2D residual blocks that also read the frame before, each ending in an upsampling."""

    can_tile = False

    def __init__(self, vae: AutoencoderKLWan, file: Path) -> None:
        self.vae, self.unnormalised = vae, check_decoder_file(file, vae.config)
        self.weights = {key.partition(".")[2]: w for key, w in load_file(file).items() if key.startswith("decoder.")}

    def _decode(self, latents: Tensor) -> Iterator[Tensor]:
        device = torch.device("cpu") if self.on_cpu else get_module_execution_device(self.vae)
        dtype = self.dtype or (torch.float16 if wants_float16(device) else torch.float32)
        weights = {key: weight.to(device).float() for key, weight in self.weights.items()}
        weights["7.conv.weight"] = weights["7.conv.weight"][-256:]  # some files could grow time here, and do not
        weights |= {f"{first + 5}.weight": fold_upsampling(weights[f"{first + 5}.weight"]) for first in STAGES}
        weights = {key: channels_last(weight, dtype) for key, weight in weights.items()}
        history: dict[int, Tensor] = {}
        mean, std = latent_statistics(self.vae, device)
        for index, piece in enumerate(latents.split(PIECE, 2)):
            piece = piece.to(device).float()
            hidden = (3 * torch.tanh((piece * std + mean if self.unnormalised else piece) / 3)).to(dtype)
            frames = F.pixel_shuffle(_network(hidden, weights, history), self.vae.config.patch_size or 1)
            pixels = rearrange(frames.float() * 2 - 1, "(t b) c h w -> b c t h w", b=len(latents))
            yield pixels if index else pixels[:, :, 3:]  # the first latent frame stands for one frame


def _network(latents: Tensor, weights: dict[str, Tensor], history: dict[int, Tensor]) -> Tensor:
    """Frames are [T·B,C,H,W], channels-last. `history` carries each block's last input to the next piece."""

    def conv(name: str, x: Tensor, padding: int = 1) -> Tensor:
        return F.conv2d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), padding=padding)

    batch, x = len(latents), conv("1", rearrange(latents, "b c t h w -> (t b) c h w")).relu_()
    for first, growth in STAGES.items():
        for block in range(first, first + 3):
            before = torch.cat([history[block] if block in history else torch.zeros_like(x[:batch]), x[:-batch]])
            history[block] = x[-batch:].clone()
            update = conv(f"{block}.conv.0", torch.cat([x, before], 1)).relu_()
            x = conv(f"{block}.conv.4", conv(f"{block}.conv.2", update).relu_()).add_(x).relu_()
        # Growing time is pointwise, so it can come before the upsampling, which then folds into its convolution.
        x = rearrange(conv(f"{first + 4}.conv", x, 0), "(t b) (g c) h w -> (t g b) h w c", b=batch, g=growth)
        x = F.conv_transpose2d(x.movedim(-1, 1), weights[f"{first + 5}.weight"], stride=2, padding=1)
    return conv("22", x.relu_())
