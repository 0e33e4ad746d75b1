"""How Wan's transformer sees conditioning frames and pictures, in each of the ways that its models were trained to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mev_wan.models.sampling import is_image_model, is_vace
from mev_wan.models.vae import encode_frames
from mev_wan.timeline.frames import latent_position

GREY = 127.5  # of a frame that is not known


class Shown(NamedTuple):
    """What a piece of a video must agree with. Frames count from the start of its excerpt."""

    length: int
    new: range
    frames: np.ndarray | None  # uint8 [B,4n+1,H,W,3], up to the last known one; those in `new` only lead up to it
    size: tuple[int, int]
    pictures: Mapping[int, np.ndarray]  # uint8 [H,W,3], by frame
    references: Sequence[np.ndarray] = ()  # from `fit_reference`


class FrameConditioning(NamedTuple):
    """What the transformer gets beside the noisy latents. With no fields set, that is only the timestep."""

    clean: Tensor | None = None  # latents [B,C,F,h,w], which stand in for the noisy ones, at timestep 0
    is_clean: Tensor | None = None  # bool [F]: the frames in which they do
    keyframes: Tensor | None = None  # latents [1,C,K,h,w], which are more frames of tokens, at timestep 0
    keyframe_frames: tuple[int, ...] = ()  # the pixel frame of each keyframe
    channels: Tensor | None = None  # an image model's mask and encoded pictures, [1,4+C,F,h,w]
    image_embeds: Tensor | None = None  # Wan2.1's CLIP features of those pictures
    control: Tensor | None = None  # what VACE's own blocks read, [B,96,R+F,h,w]
    references: int = 0  # R: references are denoised as latent frames before the video's

    def frames_held(self, length: int, stride: int) -> list[np.ndarray]:
        """The pixel frames in each frame of tokens, for a video of `length`. A reference has NaN: it sees no events."""
        own = np.split(np.arange(length), range(1, length, stride))
        return [*np.full((self.references, 1), np.nan), *own, *np.array(self.keyframe_frames)[:, None]]

    def inputs(self, latents: Tensor, timestep: Tensor, stride: int) -> dict[str, Any]:
        """The transformer's arguments, for noisy latents at one timestep."""
        x, timestep, more = self.hold(latents), timestep.expand(len(latents)), dict[str, Any]()
        if self.is_clean is not None:
            timestep = timestep[:, None] * ~self.is_clean.to(timestep.device)
        if self.keyframes is not None:
            more["keyframes"] = self.keyframes.to(x), [latent_position(frame, stride) for frame in self.keyframe_frames]
        if self.control is not None:
            more["control_hidden_states"] = self.control.to(x).expand(len(x), -1, -1, -1, -1)
        if self.channels is not None:
            x = torch.cat([x, self.channels.to(x).expand(len(x), -1, -1, -1, -1)], 1)
        image = None if self.image_embeds is None else self.image_embeds.to(x).repeat(len(x), 1, 1)
        return {"hidden_states": x, "timestep": timestep, "encoder_hidden_states_image": image, **more}

    def hold(self, latents: Tensor) -> Tensor:
        """With the clean frames in their places."""
        if self.clean is None or self.is_clean is None:
            return latents
        return torch.where(self.is_clean.to(latents.device)[:, None, None], self.clean.to(latents), latents)


@torch.no_grad()
def conditioning_for(pipe: Any, shown: Shown) -> FrameConditioning:
    """In the way that the pipeline's model was trained to read."""
    if is_vace(config := pipe.experts[0].config):
        return _as_control(pipe.vae, shown, pipe.vae_scale_factor_spatial)
    if not is_image_model(config):
        return _as_clean_frames(pipe.vae, shown)
    pictures, embeds = list(shown.pictures.values()), None
    if config.image_dim:
        pixels = pipe.image_processor(images=pictures, return_tensors="pt").to(pipe._execution_device)
        embeds = pipe.image_encoder(**pixels, output_hidden_states=True).hidden_states[-2]
    return _as_channels(pipe.vae, pictures, shown.length)._replace(image_embeds=embeds)


def _as_clean_frames(vae: AutoencoderKLWan, shown: Shown) -> FrameConditioning:
    """Known frames, and a picture in the first frame, are held in their places. Other pictures are keyframes."""
    found, later = FrameConditioning(), {frame: picture for frame, picture in shown.pictures.items() if frame}
    if later:
        latents = encode_frames(vae, np.stack(list(later.values()))[:, None])
        found = FrameConditioning(keyframes=latents.transpose(0, 2), keyframe_frames=tuple(later))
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


def _as_channels(vae: AutoencoderKLWan, pictures: list[np.ndarray], num_frames: int) -> FrameConditioning:
    """For the 14B image models: a grey video with the first and perhaps the last picture, and a mask of those."""
    video = np.full((1, num_frames, *pictures[0].shape), GREY, np.float32)
    video[0, [0, -1][: len(pictures)]] = pictures
    latents = encode_frames(vae, video)
    mask = latents.new_zeros(1, vae.config.scale_factor_temporal, *latents.shape[2:])  # a channel for each frame
    mask[:, -1, -1] = len(pictures) - 1
    mask[:, :, 0] = 1
    return FrameConditioning(channels=torch.cat([mask, latents], 1))


def _as_control(vae: AutoencoderKLWan, shown: Shown, scale: int) -> FrameConditioning:
    """For VACE: the latents of the frames to keep and of those to change, each grey elsewhere, and a mask."""
    given = np.empty((1, 0, *shown.size, 3), np.uint8) if shown.frames is None else shown.frames
    known = {n: given[:, n] for n in range(given.shape[1]) if n not in shown.new} | dict(shown.pictures)
    video = np.full((len(given), shown.length, *shown.size, 3), GREY, np.float32)
    to_change = encode_frames(vae, video[:1])  # nothing is shown of the frames that are made
    for frame, picture in known.items():
        video[:, frame] = picture
    to_keep = encode_frames(vae, video) if known else to_change
    # 1 where a frame is to be made. VACE resamples it in time, so one of a latent frame's frames stands for all.
    mask = to_keep.new_tensor([[[frame not in known for frame in range(shown.length)]]])
    mask = interpolate(mask, to_keep.shape[2], mode="nearest-exact")[..., None, None]
    mask = mask.expand(len(video), scale**2, *to_keep.shape[2:])
    control = torch.cat([to_keep, to_change.expand_as(to_keep), mask], 1)
    for picture in shown.references:
        latents = encode_frames(vae, picture[None, None])
        latents = pad(latents, (0, 0, 0, 0, 0, 0, 0, control.shape[1] - latents.shape[1]))
        control = torch.cat([latents.expand(len(video), -1, -1, -1, -1), control], 2)
    return FrameConditioning(control=control, references=len(shown.references))


def fit_reference(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """All of a reference, in the middle of a white frame, scaled as VACE's authors scale it."""
    scale = min(side / own for side, own in zip(size, picture.shape, strict=False))
    height, width = (max(1, int(own * scale)) for own in picture.shape[:2])
    scaled = interpolate(torch.from_numpy(picture).permute(2, 0, 1)[None].float(), (height, width), mode="bilinear")
    frame, top, left = np.full((*size, 3), 255, np.float32), (size[0] - height) // 2, (size[1] - width) // 2
    frame[top : top + height, left : left + width] = scaled[0].permute(1, 2, 0)
    return frame
