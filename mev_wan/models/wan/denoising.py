"""The denoising loop, with classifier-free guidance."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import MagCacheConfig
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.models.adapters.lora import merged_linears
from mev_wan.models.offload import is_offloaded
from mev_wan.models.request import Request
from mev_wan.models.samplers import start_scheduler, steps_by_sigmas
from mev_wan.models.sharing import StandIn
from mev_wan.models.wan.conditioning import FrameConditioning
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.event_loras import EventLoras
from mev_wan.models.wan.float8 import float8_linears
from mev_wan.models.wan.self_attention import choose_self_attention

# The `fast` preset's step cache.
EXACT_SHARE = 0.2  # of the steps: the first ones settle the layout, so all of them are computed
FEW_STEPS = 8  # with no more than these, every step differs too much from the last to be reused
REUSED_STEPS = 2  # after each computed one


class CallOptions(NamedTuple):
    """The arguments of `WanPipeline`'s call that are not settings of the video."""

    generator: Any = None
    latents: Tensor | None = None
    negative_prompt: str | list[str] | None = None
    prompt_embeds: Tensor | Prompt | None = None
    negative_prompt_embeds: Tensor | None = None
    num_videos_per_prompt: int = 1
    attention_kwargs: dict[str, Any] | None = None
    callback_on_step_end: Callable[..., dict[str, Any]] | None = None
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",)

    def share(self, number: int, count: int) -> "CallOptions":
        """For one of `count` prompts. Some options have an entry for each prompt, or for each video."""
        shares: dict[str, Any] = {}
        for name in ("generator", "latents", "negative_prompt", "negative_prompt_embeds"):
            if isinstance(value := getattr(self, name), list | Tensor):
                shares[name] = value[len(value) * number // count : math.ceil(len(value) * (number + 1) / count)]
        return self._replace(**shares)


class Denoiser:
    """Denoises each piece of one request's videos. Its caller holds the pipeline's lock."""

    def __init__(self, pipe: Any, request: Request, options: CallOptions, step_done: Callable[[], object]) -> None:
        self.pipe, self.request, self.options, self.step_done = pipe, request, options, step_done
        self.sampling, self.method = request.settings.sampling, request.settings.method
        self.event_loras = EventLoras(pipe.experts[0], request, options.num_videos_per_prompt)
        self.interrupted = False  # once it is, no later piece takes a step either

    @torch.no_grad()
    def __call__(self, prompts: list[Prompt], conditioning: FrameConditioning, times: list[np.ndarray]) -> Tensor:
        """The latents [B,C,F,h,w]. A second prompt is guidance's unconditional one.

        `times` are the seconds of the pixel frames in each frame of tokens: references, the video's, then keyframes.
        """
        pipe, options = self.pipe, self.options
        device, stride = pipe._execution_device, pipe.vae_scale_factor_temporal
        scheduler, noise_scale = start_scheduler(pipe.scheduler, self.sampling, device)
        scheduler.set_begin_index(0)  # or it would wait for the device, to find its place
        noise = {"generator": options.generator} if "generator" in signature(scheduler.step).parameters else {}
        frames = len(times) - len(conditioning.keyframe_frames)
        size = len(prompts[0].text), pipe.experts[0].config.out_channels, *self.sampling.size, 1 + stride * (frames - 1)
        latents = noise_scale * pipe.prepare_latents(*size, torch.float32, device, options.generator, options.latents)
        self_attention = choose_self_attention(self.request, prompts[0].events, prompts[0].frame_times, frames)

        # diffusers' callbacks and step caches read and set these.
        pipe._num_timesteps, pipe._interrupt = len(scheduler.timesteps), self.interrupted
        pipe._guidance_scale, pipe._attention_kwargs = self.sampling.guidance_scale, options.attention_kwargs
        for model, steps, guidance in self._stages(scheduler):
            dtype, prompts = model.dtype, self._prepared(model, prompts, times, latents)
            with self._reusing_steps(model, steps):
                for step in steps:
                    if pipe.interrupt:
                        break
                    timestep = pipe._current_timestep = scheduler.timesteps[step]
                    inputs = conditioning.inputs(latents.to(dtype), timestep, stride)
                    inputs |= {"self_attention": self_attention, "attention_kwargs": options.attention_kwargs}
                    place = {"step_index": step, "timestep": timestep, "sigma": float(scheduler.sigmas[step])}
                    velocity = self._velocity(model, prompts, guidance, inputs, place)
                    velocity = velocity.float() if steps_by_sigmas(self.sampling) else velocity
                    latents = scheduler.step(velocity, timestep, latents, return_dict=False, **noise)[0]
                    if options.callback_on_step_end is not None:
                        latents, prompts = self._call_back(scheduler, step, latents, prompts)
                    self.step_done()
            prompts = [prompt._replace(memo=None, linears=None) for prompt in prompts]  # room for the next expert's
        pipe._current_timestep, self.interrupted = None, pipe.interrupt
        return conditioning.hold(latents)[:, :, conditioning.references :]

    def _stages(self, scheduler: Any) -> list[tuple[Any, range, float]]:
        """Each transformer with its steps and its guidance. Wan2.2's second takes the timesteps below the boundary."""
        first, second = self.sampling.guidance_scale, self.sampling.guidance_scale_2
        switch = count = len(scheduler.timesteps)
        if (ratio := self.pipe.config.boundary_ratio) is not None:
            switch = int((scheduler.timesteps >= ratio * scheduler.config.num_train_timesteps).sum())
        low_noise = self.pipe.transformer_2, range(switch, count), first if second is None else second
        return [stage for stage in ((self.pipe.transformer, range(switch), first), low_noise) if stage[1]]

    def _prepared(self, model: Any, prompts: list[Prompt], times: list[np.ndarray], latents: Tensor) -> list[Prompt]:
        """With LoRAs merged and the text's keys kept for all steps, unless a callback or a scale may change those."""
        steady = self.options.callback_on_step_end is None and "scale" not in (self.options.attention_kwargs or {})
        device, resident = latents.device, not is_offloaded(model)
        if not self.method.quantise:
            linears = [merged_linears(block, device) if steady and resident else {} for block in model.all_blocks]
        elif not (resident and any(linears := [float8_linears(block, device, steady) for block in model.all_blocks])):
            raise InputError(
                '`quantise="fp8"` can take no layer here: the weights are quantised, offloaded within the model, '
                "or under LoRAs that a callback or a scale may change"
            )
        linears.append({})  # for the layers outside the blocks
        self.event_loras.add(model, linears, times, latents)
        texts = (prompt._replace(text=prompt.text.to(device, model.dtype)) for prompt in prompts)
        return [prompt._replace(memo={} if steady else None, linears=linears) for prompt in texts]

    @contextmanager
    def _reusing_steps(self, model: Any, own: range) -> Iterator[None]:
        """For `fast`, MagCache on a fixed schedule, which needs no calibration. `own` are this transformer's steps."""
        steps = self.pipe.num_timesteps
        if self.method.preset != "fast" or steps <= FEW_STEPS or model.is_cache_enabled:  # a user's own cache stays
            yield
            return
        ratios = torch.ones(steps)
        ratios[-1] = 0  # far from 1, so the last step, which gives the fine detail, is computed
        cache = MagCacheConfig(
            mag_ratios=ratios[own.start : own.stop],
            num_inference_steps=len(own),
            retention_ratio=max(0, EXACT_SHARE * steps - own.start) / len(own),
            max_skip_steps=REUSED_STEPS,
        )
        model.enable_cache(cache)
        try:
            yield
        finally:
            model.disable_cache()

    def _velocity(self, model: Any, prompts: list[Prompt], guidance: float, inputs: Any, place: Any) -> Tensor:
        """One step's prediction. `place` tells a step cache where the loop is."""
        found, names = [], ("cond", "uncond") if self.pipe.do_classifier_free_guidance else ("cond",)
        for name, prompt in zip(names, prompts, strict=False):
            with model.cache_context(name, num_inference_steps=self.pipe.num_timesteps, **place):
                found.append(model(encoder_hidden_states=prompt, return_dict=False, **inputs)[0])
        return found[0] if len(found) == 1 else found[1] + guidance * (found[0] - found[1])

    def _call_back(self, scheduler: Any, step: int, latents: Tensor, prompts: list[Prompt]) -> tuple[Tensor, Any]:
        """As in diffusers, a callback reads and replaces the latents and the texts as tensors. The events stay."""
        callback: Any = self.options.callback_on_step_end
        names = "prompt_embeds", "negative_prompt_embeds"
        tensors: dict[str, Any] = dict.fromkeys(names) | {"latents": latents}
        tensors |= {name: prompt.text for name, prompt in zip(names, prompts, strict=False)}
        wanted = getattr(callback, "tensor_inputs", self.options.callback_on_step_end_tensor_inputs)
        if unknown := set(wanted) - tensors.keys():
            raise InputError(f"a callback can read {', '.join(tensors)}, and not {min(unknown)}")
        view = _CallsPipeline(self.pipe, {"scheduler": scheduler})
        tensors |= callback(view, step, self.pipe.current_timestep, {name: tensors[name] for name in wanted})
        return tensors["latents"], [prompt._replace(text=tensors[n]) for n, prompt in zip(names, prompts, strict=False)]


class _CallsPipeline(StandIn):
    """The pipeline with this call's scheduler. What a callback sets, such as `_interrupt`, reaches the pipeline."""

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stands_for, name, value)
