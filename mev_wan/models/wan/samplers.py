"""The schedulers that a sampler's name stands for. To add one, give it a row here and a name in `Sampler`."""

from typing import Any

from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from mev_wan.models.sampling import Sampler, shift_key, shift_of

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


def make_scheduler(scheduler: Any, sampler: Sampler | None, shift: float | None) -> Any:
    """`scheduler` itself, unless another sampler or shift is asked for."""
    kind, options = SAMPLERS[sampler] if sampler else (type(scheduler), {})
    shift = shift or scheduler_shift(scheduler)
    changed = {shift_key(kind.__name__): shift}
    if kind is not type(scheduler):
        return kind(**options, **changed)
    return scheduler if shift == scheduler_shift(scheduler) else kind.from_config(scheduler.config, **changed)
