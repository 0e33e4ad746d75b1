"""The schedulers that a sampler's name stands for. To add one, give it a row in `SAMPLERS`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from mev_wan.models.sampling import Sampling

_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
# Each is a class of diffusers, with its options. Re-noising is x₀ = x − σv, and then x = (1 − σ′)x₀ + σ′ε.
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "unipc": ("UniPCMultistepScheduler", _FLOW),
    "euler": ("FlowMatchEulerDiscreteScheduler", {}),
    "dpm++": ("DPMSolverMultistepScheduler", _FLOW),
    "renoise": ("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
}


def start_scheduler(configured: Any, sampling: "Sampling", device: Any) -> tuple[Any, float]:
    """A new scheduler with its timesteps set, and the scale of the noise to start from.

    `configured` is the pipeline's, whose class and options apply unless `sampling` names another sampler.
    """
    import diffusers  # here, so that a command can check a sampler's name before torch loads

    name, options = SAMPLERS[sampling.sampler] if sampling.sampler else (type(configured).__name__, {})
    options, steps = (
        options | {shift_key(name): 1.0 if sampling.timesteps else sampling.shift},
        sampling.num_inference_steps,
    )
    if sampling.timesteps or sampling.sampler == "renoise":
        scheduler = getattr(diffusers, name)(**options)
        sigmas = np.array(sampling.timesteps) / 1000 if sampling.timesteps else 1 - np.arange(steps) / steps
        scheduler.set_timesteps(device=device, sigmas=sigmas)
        return scheduler, float(scheduler.sigmas[0])
    same = name == type(configured).__name__
    scheduler = with_shift(configured, sampling.shift) if same else getattr(diffusers, name)(**options)
    scheduler.set_timesteps(steps, device=device)
    return scheduler, 1.0


def with_shift(scheduler: Any, shift: float | None) -> Any:
    """A new scheduler like this one."""
    return type(scheduler).from_config(scheduler.config, **{shift_key(type(scheduler).__name__): shift})


def scheduler_shift(scheduler: Any) -> float:
    """Euler's `set_shift` changes an attribute and not the config."""
    name = type(scheduler).__name__
    return scheduler.shift if name == SAMPLERS["euler"][0] else stored_shift(scheduler.config, name)


def stored_shift(scheduler_config: Mapping[str, Any], class_name: str) -> float:
    return scheduler_config.get(shift_key(class_name), 1.0)


def shift_key(class_name: str) -> str:
    """UniPC and the flow-matching Euler scheduler name the shift differently."""
    return "shift" if class_name.startswith("FlowMatch") else "flow_shift"
