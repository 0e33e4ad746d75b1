"""How Wan's transformer sees conditioning frames and pictures, in each of the ways that its models were trained to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from torch.nn.functional import pad

from mev_wan.models.sampling import is_image_model
from mev_wan.models.vae import encode_frames
from mev_wan.timeline.frames import latent_position


class Shown(NamedTuple):
    """What a piece of a video must agree with. Frames count from the start of its excerpt."""

    length: int
    new: range
    frames: np.ndarray | None  # uint8 [B,4n+1,H,W,3], up to the last known one; those in `new` only lead up to it
    pictures: Mapping[int, np.ndarray]  # uint8 [H,W,3], by frame


class FrameConditioning(NamedTuple):
    """What the transformer gets beside the noisy latents. With no fields set, that is only the timestep."""

    clean: Tensor | None = None  # latents [B,C,F,h,w], which stand in for the noisy ones at timestep 0…
    is_clean: Tensor | None = None  # …in these frames, bool [F]
    keyframes: Tensor | None = None  # latents [1,C,K,h,w], which are more frames of tokens, at timestep 0…
    keyframe_frames: tuple[int, ...] = ()  # …for the pictures in these pixel frames
    channels: Tensor | None = None  # an image model's mask and encoded pictures, [1,4+C,F,h,w]
    image_embeds: Tensor | None = None  # and Wan2.1's CLIP features of them

    @classmethod
    @torch.no_grad()
    def of(cls, pipe: Any, shown: Shown) -> "FrameConditioning":
        if not is_image_model(config := pipe.experts[0].config):
            return cls.of_clean_frames(pipe.vae, shown)
        pictures = list(shown.pictures.values())
        embeds = pipe.encode_pictures(pictures) if config.image_dim else None
        return cls.of_channels(pipe.vae, pictures, shown.length)._replace(image_embeds=embeds)

    @classmethod
    def of_clean_frames(cls, vae: AutoencoderKLWan, shown: Shown) -> "FrameConditioning":
        """Known frames, and a picture in the first frame, are held in their places. Other pictures are keyframes."""
        found, later = cls(), {frame: picture for frame, picture in shown.pictures.items() if frame}
        if later:
            latents = encode_frames(vae, np.stack(list(later.values()))[:, None])
            found = cls(keyframes=latents.transpose(0, 2), keyframe_frames=tuple(later))
        frames, new = shown.frames, shown.new
        if 0 in shown.pictures:
            frames, new = shown.pictures[0][None, None] if frames is None else frames, range(1, new.stop)
            frames[:, 0] = shown.pictures[0]
        if frames is None:
            return found
        stride, latents = vae.config.scale_factor_temporal, encode_frames(vae, frames)
        # The number of latent frames that reach up to each of these pixel frames.
        start, stop, count = (-((1 - frame) // stride) + (frame > 0) for frame in (new.start, new.stop, shown.length))
        is_clean = torch.tensor([not start <= index < stop for index in range(count)], device=latents.device)
        return found._replace(clean=pad(latents, (0, 0, 0, 0, 0, count - latents.shape[2])), is_clean=is_clean)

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

    def inputs(self, latents: Tensor, timestep: Tensor, stride: int) -> dict[str, Any]:
        """The transformer's arguments, for noisy latents at one timestep."""
        x, timestep, more = self.hold(latents), timestep.expand(len(latents)), {}
        if self.is_clean is not None:
            timestep = timestep[:, None] * ~self.is_clean.to(timestep.device)
        if self.keyframes is not None:
            more["keyframes"] = self.keyframes.to(x), [latent_position(frame, stride) for frame in self.keyframe_frames]
        if self.channels is not None:
            x = torch.cat([x, self.channels.to(x).expand(len(x), -1, -1, -1, -1)], 1)
        image = None if self.image_embeds is None else self.image_embeds.to(x).repeat(len(x), 1, 1)
        return {"hidden_states": x, "timestep": timestep, "encoder_hidden_states_image": image, **more}

    def hold(self, latents: Tensor) -> Tensor:
        """With the clean frames in their places."""
        if self.clean is None or self.is_clean is None:
            return latents
        return torch.where(self.is_clean.to(latents.device)[:, None, None], self.clean.to(latents), latents)
