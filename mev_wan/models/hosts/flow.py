"""One call that gives any flow-matching host's velocity."""

from inspect import Parameter, signature
from typing import Any

from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn

from mev_wan.errors import InputError
from mev_wan.models.adapters.weights import adapter_of
from mev_wan.models.hosts.check import tried_host
from mev_wan.models.hosts.passes import accept_events
from mev_wan.nn import EventCondition


def predict_flow(
    model: nn.Module,
    noisy: Tensor,
    timestep: Tensor,
    text: Tensor,
    text_mask: Tensor | None = None,
    events: EventCondition | None = None,
    frame_times: Tensor | None = None,
    **more: Any,
) -> Tensor:
    """The velocity `noise − clean` at noisy = (1 − σ)·clean + σ·noise, both [B,C,F,H,W], where `timestep` is 1000·σ.

    `text` is [B,S,C] from the host's encoder, and `frame_times` [B,F] is each latent frame's time in seconds.
    `more` goes to the host's own `forward`, such as HunyuanVideo's `pooled_projections`.
    """
    inner, host = unwrap_module(model), tried_host(model)
    if host.flow is None:
        raise InputError(f"{host.model.__name__} is not a flow-matching model")
    timestep = {"1000": timestep, "unit": timestep / 1000, "reversed": 1000 - timestep}[host.flow]
    arguments = host.call_arguments(inner, noisy, timestep, text, text_mask) | more
    for name, parameter in list(signature(type(inner).forward).parameters.items())[1:]:
        is_needed = parameter.default is Parameter.empty and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        if is_needed and name not in arguments:
            raise InputError(f"{host.model.__name__} also needs {name}")
    if events is not None:
        if adapter_of(inner) is None:  # the hooks stay, since gradient checkpointing runs the blocks again later
            accept_events(inner, host)
        arguments |= {"events": events, "frame_times": frame_times}
    velocity = host.as_latents(inner, model(**arguments)[0], noisy)
    return -velocity if host.flow == "reversed" else velocity
