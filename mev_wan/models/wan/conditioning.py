"""How Wan's transformer sees conditioning frames, in each of the ways that its models were trained to."""

from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from mev_wan.data.video.stills import read_picture
from mev_wan.models.given import Splice
from mev_wan.models.request import Request
from mev_wan.models.sampling import is_image_model
from mev_wan.models.vae import encode_frames


class FrameConditioning(NamedTuple):
    """What the transformer gets beside the noisy latents. With no fields set, that is only the timestep."""

    clean: Tensor | None = None  # latents [1,C,F,h,w], which stand in for the noisy ones at timestep 0…
    is_clean: Tensor | None = None  # …in these frames, bool [F]
    channels: Tensor | None = None  # an image model's mask and encoded pictures, [1,4+C,F,h,w]
    image_embeds: Tensor | None = None  # and Wan2.1's CLIP features of them

    @classmethod
    @torch.no_grad()
    def of(cls, pipe: Any, request: Request) -> "FrameConditioning":
        sampling, config = request.settings.sampling, pipe.experts[0].config
        pictures = [read_picture(picture, sampling.size) for picture in request.given.pictures]
        if request.splice is not None:
            return cls.of_splice(pipe.vae, request.splice)
        if is_image_model(config):
            embeds = pipe.encode_pictures(pictures) if config.image_dim else None
            return cls.of_channels(pipe.vae, pictures, sampling.num_frames)._replace(image_embeds=embeds)
        count = pipe.info.grid.latent_frames(sampling.num_frames)
        return cls.of_frames(pipe.vae, pictures[0][None], range(1, count), count) if pictures else cls()

    @classmethod
    def of_frames(cls, vae: AutoencoderKLWan, frames: np.ndarray, free: range, count: int) -> "FrameConditioning":
        """Of `count` latent frames, all outside `free` are held at the latents of `frames`."""
        latents = encode_frames(vae, frames[None])
        is_clean = torch.tensor([index not in free for index in range(count)], device=latents.device)
        return cls(nn.functional.pad(latents, (0, 0, 0, 0, 0, count - latents.shape[2])), is_clean)

    @classmethod
    def of_splice(cls, vae: AutoencoderKLWan, splice: Splice) -> "FrameConditioning":
        if (frames := splice.context()) is None:
            return cls()
        stride, first = vae.config.scale_factor_temporal, splice.excerpt.start
        start, stop, count = (
            -((first + 1 - frame) // stride) + (frame > first)  # latent frames that reach up to this frame
            for frame in (splice.new.start, splice.new.stop, splice.excerpt.stop)
        )
        return cls.of_frames(vae, frames, range(start, stop), count)

    @classmethod
    def of_channels(cls, vae: AutoencoderKLWan, pictures: list[np.ndarray], num_frames: int) -> "FrameConditioning":
        """For the 14B image models: a grey video with the first and perhaps the last picture, and a mask of those."""
        video = np.full((1, num_frames, *pictures[0].shape), 127.5, np.float32)
        video[0, [0, -1][: len(pictures)]] = pictures
        latents = encode_frames(vae, video)
        mask = latents.new_zeros(1, vae.config.scale_factor_temporal, *latents.shape[2:])  # a channel for each frame
        mask[:, -1, -1] = len(pictures) - 1
        mask[:, :, 0] = 1
        return cls(channels=torch.cat([mask, latents], 1))

    def inputs(self, latents: Tensor, timestep: Tensor) -> dict[str, Any]:
        """The transformer's arguments, for noisy latents at one timestep."""
        x, timestep = self.hold(latents), timestep.expand(len(latents))
        if self.is_clean is not None:
            timestep = timestep[:, None] * ~self.is_clean.to(timestep.device)
        if self.channels is not None:
            x = torch.cat([x, self.channels.to(x).expand(len(x), -1, -1, -1, -1)], 1)
        image = None if self.image_embeds is None else self.image_embeds.to(x).repeat(len(x), 1, 1)
        return {"hidden_states": x, "timestep": timestep, "encoder_hidden_states_image": image}

    def hold(self, latents: Tensor) -> Tensor:
        """With the clean frames in their places."""
        if self.clean is None or self.is_clean is None:
            return latents
        return torch.where(self.is_clean.to(latents.device)[:, None, None], self.clean.to(latents), latents)
