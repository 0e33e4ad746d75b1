"""The schedulers that a sampler's name stands for. To add one, give it a row in `SAMPLERS`."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from mev_wan.models.sampling import Sampling

_EULER, _FLOW = "FlowMatchEulerDiscreteScheduler", {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
# Each is a class of diffusers, with its options. Re-noising is x₀ = x − σv, and then x = (1 − σ′)x₀ + σ′ε.
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "unipc": ("UniPCMultistepScheduler", _FLOW),
    "euler": (_EULER, {}),
    "dpm++": ("DPMSolverMultistepScheduler", _FLOW),
    "renoise": (_EULER, {"stochastic_sampling": True}),
}
TAKE_TIMESTEPS = [name for name, (scheduler, _) in SAMPLERS.items() if scheduler == _EULER]


def steps_by_sigmas(sampling: "Sampling") -> bool:
    """Whether we give the scheduler its noise levels, as distilled models' own samplers do, in float32."""
    return bool(sampling.timesteps) or sampling.sampler == "renoise"


def start_scheduler(configured: Any, sampling: "Sampling", device: Any) -> tuple[Any, float]:
    """A new scheduler with its timesteps set, and the scale of the noise to start from.

    `configured` is the pipeline's, whose class and options apply unless `sampling` names another sampler.
    """
    import diffusers  # here, so that a command can check a sampler's name before torch loads

    name, options = SAMPLERS[sampling.sampler] if sampling.sampler else (type(configured).__name__, {})
    steps, shift = sampling.num_inference_steps, 1.0 if sampling.timesteps else sampling.shift
    if name == type(configured).__name__ and not steps_by_sigmas(sampling):
        scheduler = with_shift(configured, shift)
    else:
        scheduler = getattr(diffusers, name)(**options, **{shift_key(name): shift})
    if steps_by_sigmas(sampling):
        sigmas = np.array(sampling.timesteps) / 1000 if sampling.timesteps else 1 - np.arange(steps) / steps
        scheduler.set_timesteps(device=device, sigmas=sigmas)
        return scheduler, float(scheduler.sigmas[0])
    scheduler.set_timesteps(steps, device=device)
    return scheduler, 1.0


def with_shift(scheduler: Any, shift: float | None) -> Any:
    """A new scheduler like this one."""
    return type(scheduler).from_config(scheduler.config, **{shift_key(type(scheduler).__name__): shift})


def scheduler_shift(scheduler: Any) -> float:
    """Euler's `set_shift` changes an attribute and not the config."""
    name = type(scheduler).__name__
    return scheduler.shift if name == _EULER else scheduler.config.get(shift_key(name), 1.0)


def shift_key(class_name: str) -> str:
    """UniPC and the flow-matching Euler scheduler name the shift differently."""
    return "shift" if class_name.startswith("FlowMatch") else "flow_shift"
