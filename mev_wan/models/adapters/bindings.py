"""A host's bindings. `model.rerope` binds the branch, or the text attention if there is no branch. `model.text_rerope`
binds the text attention where that differs from the branch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.nn import BoundEvents, EventCondition, ReRoPE
from mev_wan.nn.bindings import make_binding, sample_of

BINDING_PARTS = ("rerope", "text_rerope")
_UNTRAINED, _DEFAULT = (None, "default"), ReRoPE()


class PassEvents(NamedTuple):
    in_text: BoundEvents | None  # None where the captions stay out of the text attention
    in_branch: BoundEvents | None  # None with no branch


def set_bindings(model: Any, branch: str | None, text: str | None) -> None:
    """New bindings, by name. None stands for no branch, and for captions that stay out of the text attention."""
    made, like = [make_binding(name) for name in _distinct(branch, text)], next(model.parameters(), torch.empty(0))
    made = made if like.is_meta else [binding.to(like.device) for binding in made]  # an empty model is filled later
    model.rerope, model.text_rerope, *_ = *made, None, None
    model.binding_names = branch, text


def bind_events(
    model: Any, events: EventCondition, times: Tensor, extra_frames: int = 0, binding: ReRoPE | None = None
) -> PassEvents:
    """`binding` is one call's own, for a model with no adapter."""
    names, second = getattr(model, "binding_names", _UNTRAINED), getattr(model, "text_rerope", None)
    if binding is not None and (names != _UNTRAINED or getattr(model, "event_adapter", None)):
        raise InputError("`binding` is for a model with no adapter, and this one has an adapter, with its own binding")
    first = getattr(model, "rerope", _DEFAULT) if binding is None else binding.to(times.device)
    if first is None:
        raise InputError("events need an event branch, and the flat preset has none")
    bound = first.bind(events, times, extra_frames)
    in_text = bound if second is None else second.bind(events, times, extra_frames)
    return PassEvents(in_text if names[1] else None, bound if names[0] else None)


def check_bindings(*models: Any) -> None:
    """Refuse to save a binding that could not be rebuilt from its name and its weights."""
    for model in models:
        for part, name in zip(BINDING_PARTS, _distinct(*getattr(model, "binding_names", ())), strict=False):
            if not _loads_as(binding := getattr(model, part), make_binding(name)):
                raise InputError(
                    f"this model's {type(binding).__name__} cannot be stored: {name!r} and the weights would load as "
                    "another binding. Name its class with register_binding, choose that as the preset, with any "
                    'arguments as "NAME(KEY=VALUE)", and keep all that changes in its parameters'
                )


def _loads_as(binding: ReRoPE, new: ReRoPE) -> bool:
    weights = dict(binding.named_parameters())
    if type(binding) is not type(new) or weights.keys() != dict(new.named_parameters()).keys():
        return False
    if any(type(weight) is not torch.nn.Parameter or weight.is_meta for weight in weights.values()):
        return True  # sharded or offloaded weights cannot be tried
    new.load_state_dict(weights, strict=False)
    device = next((tensor.device for tensor in binding.state_dict().values()), "cpu")
    return torch.allclose(sample_of(binding, device).cpu(), sample_of(new), 1e-3, 1e-4, equal_nan=True)


def _distinct(*names: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))
