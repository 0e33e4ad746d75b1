"""Bindings by name. Files name one in text, such as "mine(width=2)". That is read, and never run or imported."""

import ast
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mev_wan.errors import InputError, first_line
from mev_wan.nn.baselines import HardMask, PlainRoPE, PromptRelay
from mev_wan.nn.condition import EventCondition
from mev_wan.nn.rerope import ReRoPE

_BINDINGS: dict[str, Callable[..., ReRoPE]] = {
    "default": ReRoPE,
    "paper": partial(ReRoPE, window=False),
    "hard-mask": HardMask,
    "plain-rope": PlainRoPE,
    "prompt-relay": PromptRelay,
}
_RESERVED = (*_BINDINGS, "flat")


def register_binding(name: str, binding: Callable[..., ReRoPE]) -> None:
    """Name a subclass of `ReRoPE`, or a function that makes one. Registering a name again replaces it."""
    if name in _RESERVED or not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"{name!r}: a binding's name is letters, digits and _ . -, and none of {', '.join(_RESERVED)}")
    if isinstance(binding, ReRoPE) or not callable(binding):
        raise InputError(f"binding {name}: give its class, and not an instance")
    _BINDINGS[name] = binding


def make_binding(text: str) -> ReRoPE:
    """A new binding, on the CPU, from "NAME" or "NAME(KEY=VALUE, …)". Random weights start the same every time."""
    name, bracket, arguments = text.partition("(")
    if name not in _BINDINGS:
        raise InputError(
            f"unknown binding {name!r}: choose from {', '.join(_BINDINGS)}. "
            "To use your own, call mev_wan.nn.register_binding first; a command takes a plugin file that does"
        )
    try:
        call = ast.parse(f"binding({arguments if bracket else ')'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise SyntaxError
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise InputError(f"binding {text}: write {name}(KEY=VALUE, …), with values such as 0.5, True or 'a'") from None
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            if not isinstance(binding := _BINDINGS[name](**keywords), ReRoPE):
                raise TypeError("it is not a subclass of ReRoPE")
            for layer in binding.modules():
                for key, weight in list(layer.named_parameters(recurse=False)):
                    if not weight.requires_grad:  # an adapter trains all of its parameters
                        delattr(layer, key)
                        layer.register_buffer(key, weight.data)
                    elif not weight.ndim:  # FSDP cannot shard a scalar
                        weight.data = weight.data[None]
            if not any(weight.is_meta for weight in binding.parameters()) and not sample_of(binding).isfinite().all():
                raise ValueError("its offset must be finite, and its bias finite or −∞")
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"binding {text}: {first_line(error)}") from error
    return binding


@torch.no_grad()
def sample_of(binding: ReRoPE, device: torch.device | str = "cpu") -> Tensor:
    """Its offset, exp(bias) and fade for a timeline with an overlap and a gap, in evaluation mode."""
    spans, training = [(0, 0.4), (0.4, 3), (2, 4), (5, 6)], binding.training
    events = EventCondition.from_captions([[torch.ones(2, 1)] * len(spans)], [spans]).to(device)
    bound = binding.eval().bind(events, torch.linspace(0, 7, 30, dtype=torch.float32, device=device)[None])
    binding.train(training)
    return torch.cat([bound.offset, bound.bias.exp(), bound.presence[..., None]], 2)
