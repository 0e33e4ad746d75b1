"""The schedulers that a sampler's name stands for. To add one, give it a row here and a name in `Sampler`."""

from typing import Any

import numpy as np
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from mev_wan.models.sampling import Sampler, Sampling, shift_key, shift_of

_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SAMPLERS: dict[Sampler, tuple[Any, dict[str, Any]]] = {
    "unipc": (UniPCMultistepScheduler, _FLOW),
    "dpm++": (DPMSolverMultistepScheduler, _FLOW),
    "euler": (FlowMatchEulerDiscreteScheduler, {}),
}


def scheduler_shift(scheduler: Any) -> float:
    """Euler's `set_shift` changes an attribute and not the config."""
    return (
        scheduler.shift
        if isinstance(scheduler, FlowMatchEulerDiscreteScheduler)
        else shift_of(scheduler.config, type(scheduler).__name__)
    )


class FewStepScheduler(FlowMatchEulerDiscreteScheduler):
    """Euler's update or re-noising, x₀ = x − σv and then x = (1 − σ′)x₀ + σ′ε, with noise from the call's generator.

    Stock's class would shift explicit timesteps, and Wan's loop gives its `step` no generator.
    """

    fixed: tuple[float, ...] | None = None  # None: evenly spaced, and then shifted
    generator: Any = None

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        even = 1 - np.arange(num_inference_steps) / num_inference_steps
        super().set_timesteps(device=device, sigmas=even if self.fixed is None else np.array(self.fixed) / 1000)

    def step(self, model_output: Tensor, timestep: Tensor, sample: Tensor, **kwargs: Any) -> Any:
        return super().step(model_output.float(), timestep, sample, generator=self.generator, **kwargs)


def scheduler_for(scheduler: Any, settings: Sampling, generator: Any = None) -> Any:
    """The scheduler for one call of a pipeline whose own is `scheduler`."""
    if settings.timesteps is None and settings.sampler != "renoise":
        return make_scheduler(scheduler, settings.sampler, settings.shift)
    shift = 1.0 if settings.timesteps else settings.shift or scheduler_shift(scheduler)
    few = FewStepScheduler(shift=shift, stochastic_sampling=settings.sampler == "renoise")
    few.fixed, few.generator = settings.timesteps, generator
    return few


def make_scheduler(scheduler: Any, sampler: Sampler | None, shift: float | None) -> Any:
    """`scheduler` itself, unless another sampler or shift is asked for."""
    kind, options = SAMPLERS[sampler] if sampler else (type(scheduler), {})
    shift = shift or scheduler_shift(scheduler)
    changed = {shift_key(kind.__name__): shift}
    if kind is not type(scheduler):
        return kind(**options, **changed)
    return scheduler if shift == scheduler_shift(scheduler) else kind.from_config(scheduler.config, **changed)
