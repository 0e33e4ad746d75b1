"""Flow matching, with Wan's conventions: σ = 1 is pure noise, and the model predicts noise − data."""

from collections.abc import Callable
from inspect import isbuiltin, signature
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.special import ndtr, ndtri

from mev_wan.errors import InputError

TIMESTEPS = 1000
LEADING, TRAILING = 0.7, 0.3  # shares of samples with conditioning frames at their start, and at their end
FIRST_FRAME_ALONE = 0.3  # of the former, at least this share has just one, as in image-to-video
LONGEST_LEADING, LONGEST_TRAILING = 6 / 13, 5 / 13  # shares of a clip's latent frames


class FlowSample(NamedTuple):
    noisy: Tensor
    timestep: Tensor  # float32 always: bfloat16 cannot tell 997 from 998
    velocity: Tensor


def sample_flow(
    latents: Tensor,
    shift: float,
    generator: torch.Generator | None = None,
    distribution: Literal["uniform", "logit_normal"] = "uniform",
    logit: tuple[float, float] = (0, 1),
    sigmas: tuple[float, float] = (0, 1),
) -> FlowSample:
    """x = (1 − σ)·latents + σ·noise, at σ = s·u / (1 + (s − 1)·u). For u uniform that is the sampler's own schedule.

    A logit-normal u is the sigmoid of a normal variable, whose mean and deviation are `logit`. Only the part of the
    distribution between `sigmas` is drawn from.
    """
    if latents.ndim != 5:
        raise InputError(f"latents must be [B,C,F,H,W], not {list(latents.shape)}")
    latents, (mean, deviation) = latents.float(), logit
    ends = torch.tensor([sigma / (shift * (1 - sigma) + sigma) for sigma in sigmas], dtype=torch.float64)
    low, high = (ends if distribution == "uniform" else ndtr((ends.logit() - mean) / deviation)).tolist()
    u = low + (high - low) * torch.rand(len(latents), generator=generator, device=latents.device, dtype=torch.float32)
    if distribution == "logit_normal":
        u = torch.sigmoid(mean + deviation * ndtri(u))
    sigma = shift * u / (1 + (shift - 1) * u)
    velocity = torch.empty_like(latents).normal_(generator=generator) - latents
    return FlowSample(latents + sigma.view(-1, 1, 1, 1, 1) * velocity, TIMESTEPS * sigma, velocity)


def sample_given_frames(latents: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """bool [B,F]: the leading and trailing latent frames to hold clean. At least one frame stays free."""
    size, frames, device = len(latents), latents.shape[2], latents.device
    draws = torch.rand(5, size, 1, generator=generator, device=device, dtype=torch.float32)
    leads, trails, alone, lead_length, trail_length = draws
    leading = 1 + (lead_length * round(LONGEST_LEADING * frames)).long() * (alone >= FIRST_FRAME_ALONE)
    leading = (leading * (leads < LEADING)).clamp(max=frames - 1)
    trailing = (1 + (trail_length * round(LONGEST_TRAILING * frames)).long()) * (trails < TRAILING)
    index = torch.arange(frames, device=device)
    return (index < leading) | (index >= frames - trailing.minimum(frames - 1 - leading))


def with_clean_frames(flow: FlowSample, latents: Tensor, given: Tensor) -> FlowSample:
    """The frames where `given` [B,F] is true have no noise and timestep 0, so the timestep becomes [B,F]."""
    noisy = torch.where(given[:, None, :, None, None], latents, flow.noisy)
    return FlowSample(noisy, torch.where(given, 0, flow.timestep[:, None]), flow.velocity)


def flow_loss(loss_fn: Callable[..., Tensor], prediction: Tensor, flow: FlowSample, given: Tensor | None) -> Tensor:
    """`loss_fn(prediction, target)` in [B,C,F,h,w], where the prediction for a conditioning frame is its target.

    A loss with an argument `sigma` gets [B,1,1,1,1], and one with `conditioning` gets bool [B,1,F,1,1].
    """
    target, size = flow.velocity, len(prediction)
    if prediction.shape != target.shape:
        raise InputError(f"the prediction is {list(prediction.shape)}, and the latents are {list(target.shape)}")
    if loss_fn is mse_loss and given is not None:  # the mean over the other frames
        return mse_loss(prediction.transpose(1, 2)[~given], target.transpose(1, 2)[~given])
    mask = (target.new_zeros(size, target.shape[2]).bool() if given is None else given)[:, None, :, None, None]
    known = {"sigma": flow.timestep.view(size, -1, 1, 1, 1).amax(1, keepdim=True) / TIMESTEPS, "conditioning": mask}
    asked = [] if isbuiltin(loss_fn) else signature(getattr(loss_fn, "forward", loss_fn)).parameters.values()
    wanted = {each.name for each in asked if each.default is each.empty or each.default is None}
    return loss_fn(target.where(mask, prediction), target, **{name: known[name] for name in known.keys() & wanted})
