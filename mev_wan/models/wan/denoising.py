"""The denoising loop, with classifier-free guidance. All that varies from call to call is an argument."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.models.adapters.lora import merged_linears
from mev_wan.models.offload import is_offloaded
from mev_wan.models.samplers import start_scheduler
from mev_wan.models.sampling import Sampling
from mev_wan.models.settings import Method
from mev_wan.models.sharing import StandIn
from mev_wan.models.wan.conditioning import FrameConditioning
from mev_wan.models.wan.context import Prompt
from mev_wan.models.wan.float8 import float8_linears
from mev_wan.models.wan.self_attention import SelfAttention
from mev_wan.models.wan.step_cache import reusing_steps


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


class StepInputs(NamedTuple):
    """What the transformer gets at every step."""

    prompts: list[Prompt]  # a second one is guidance's unconditional one
    conditioning: FrameConditioning
    self_attention: SelfAttention
    restyle: Callable[..., None]  # `EventLoras.add`, for these frames


@torch.no_grad()
def denoise(
    pipe: Any,
    step_inputs: StepInputs,
    sampling: Sampling,
    method: Method,
    options: CallOptions,
    step_done: Callable[[], object],
) -> Tensor:
    """The latents [B,C,F,h,w] for a batch of prompts."""
    (prompts, conditioning, self_attention, restyle), device = step_inputs, pipe._execution_device
    scheduler, noise_scale = start_scheduler(pipe.scheduler, sampling, device)
    scheduler.set_begin_index(0)  # or it would wait for the device, to find its place
    noise = {"generator": options.generator} if "generator" in signature(scheduler.step).parameters else {}
    length = sampling.num_frames + conditioning.references * pipe.vae_scale_factor_temporal
    size = len(prompts[0].text), pipe.experts[0].config.out_channels, *sampling.size, length
    latents = noise_scale * pipe.prepare_latents(*size, torch.float32, device, options.generator, options.latents)

    # diffusers' callbacks and step caches read and set these.
    pipe._num_timesteps = len(scheduler.timesteps)
    pipe._guidance_scale, pipe._attention_kwargs = sampling.guidance_scale, options.attention_kwargs
    with ExitStack() as stack:
        for model, steps, guidance in _stages(pipe, scheduler, sampling):
            if method.preset == "fast":
                stack.enter_context(reusing_steps(model, steps, pipe.num_timesteps))
            dtype, prompts = model.dtype, _prepared(model, prompts, method, options, restyle, latents)
            for step in steps:
                if pipe.interrupt:
                    break
                timestep = pipe._current_timestep = scheduler.timesteps[step]
                inputs = conditioning.inputs(latents.to(dtype), timestep, pipe.vae_scale_factor_temporal)
                inputs |= {"self_attention": self_attention, "attention_kwargs": options.attention_kwargs}
                place = {"step_index": step, "timestep": timestep, "num_inference_steps": pipe.num_timesteps}
                predictions, names = [], ("cond", "uncond")[: 1 + pipe.do_classifier_free_guidance]
                for index, name in enumerate(names[: len(prompts)]):
                    with model.cache_context(name, sigma=float(scheduler.sigmas[step]), **place):
                        predictions.append(model(encoder_hidden_states=prompts[index], return_dict=False, **inputs)[0])
                velocity, unconditional = predictions[0], predictions[-1]
                if len(predictions) > 1:
                    velocity = unconditional + guidance * (velocity - unconditional)
                velocity = velocity.float() if sampling.timesteps or sampling.sampler == "renoise" else velocity
                latents = scheduler.step(velocity, timestep, latents, return_dict=False, **noise)[0]
                if options.callback_on_step_end is not None:
                    latents, prompts = _call_back(pipe, scheduler, options, step, latents, prompts)
                step_done()
            prompts = [prompt._replace(memo=None, linears=None) for prompt in prompts]  # room for the next expert's
    pipe._current_timestep = None
    return conditioning.hold(latents)[:, :, conditioning.references :]


def _stages(pipe: Any, scheduler: Any, sampling: Sampling) -> list[tuple[Any, range, float]]:
    """Each transformer with its steps and its guidance. Wan2.2's second takes the timesteps below the boundary."""
    first, second = sampling.guidance_scale, sampling.guidance_scale_2
    switch = count = len(scheduler.timesteps)
    if (ratio := pipe.config.boundary_ratio) is not None:
        switch = int((scheduler.timesteps >= ratio * scheduler.config.num_train_timesteps).sum())
    low_noise = pipe.transformer_2, range(switch, count), first if second is None else second
    return [stage for stage in ((pipe.transformer, range(switch), first), low_noise) if stage[1]]


def _prepared(
    model: Any, prompts: list[Prompt], method: Method, options: CallOptions, restyle: Any, latents: Tensor
) -> list[Prompt]:
    """With LoRAs merged and the text's keys kept for all steps, unless a callback or a scale may change those."""
    steady = options.callback_on_step_end is None and "scale" not in (options.attention_kwargs or {})
    merge, device = steady and not is_offloaded(model), latents.device
    linears = [merged_linears(block, device) if merge and not method.quantise else {} for block in model.all_blocks]
    if method.quantise:
        linears = [] if is_offloaded(model) else [float8_linears(block, device, steady) for block in model.all_blocks]
        if not any(linears):
            raise InputError(
                '`quantise="fp8"` can take no layer here: the weights are quantised, offloaded within the model, '
                "or under LoRAs that a callback or a scale may change"
            )
    linears.append({})  # for the layers outside the blocks
    restyle(model, linears, latents=latents)
    return [
        p._replace(text=p.text.to(device, model.dtype), memo={} if steady else None, linears=linears) for p in prompts
    ]


class _CallsPipeline(StandIn):
    """The pipeline with this call's scheduler. What a callback sets, such as `_interrupt`, reaches the pipeline."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stands_for", "scheduler"):
            super().__setattr__(name, value)
        else:
            setattr(self.stands_for, name, value)


def _call_back(
    pipe: Any, scheduler: Any, options: CallOptions, step: int, latents: Tensor, prompts: list[Prompt]
) -> tuple[Tensor, list[Prompt]]:
    """As in diffusers, a callback reads and replaces the latents and the texts as tensors. The events stay."""
    callback, names = options.callback_on_step_end, ("prompt_embeds", "negative_prompt_embeds")
    assert callback is not None
    tensors: dict[str, Any] = dict.fromkeys(names) | {"latents": latents}
    tensors |= {name: prompt.text for name, prompt in zip(names, prompts, strict=False)}
    wanted = getattr(callback, "tensor_inputs", options.callback_on_step_end_tensor_inputs)
    if unknown := set(wanted) - tensors.keys():
        raise InputError(f"a callback can read {', '.join(tensors)}, and not {min(unknown)}")
    view = _CallsPipeline(pipe, {"scheduler": scheduler})
    tensors |= callback(view, step, pipe.current_timestep, {name: tensors[name] for name in wanted})
    return tensors["latents"], [prompt._replace(text=tensors[n]) for n, prompt in zip(names, prompts, strict=False)]
