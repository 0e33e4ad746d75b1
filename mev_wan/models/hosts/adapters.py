"""Adding, saving and loading a host's adapter: the same two files as Wan's."""

from pathlib import Path, PurePath
from typing import Any, TypeVar

from diffusers.models.attention import AttentionMixin
from diffusers.utils.torch_utils import unwrap_module
from pydantic import ValidationError
from torch import nn

from mev_wan.errors import InputError, describe
from mev_wan.models.adapters.branch import BINDINGS
from mev_wan.models.adapters.settings import PAPER_DESIGN, AdapterConfig, AdapterDesign, find_adapter
from mev_wan.models.adapters.weights import adapter_tensors, complete_adapter, design_of, load_adapter, save_adapter
from mev_wan.models.hosts.branch import attach_branch
from mev_wan.models.hosts.descriptions import host_of

Model = TypeVar("Model", bound=nn.Module)


def add_event_branch(
    transformer: Model, preset: str = "default", *, lora_rank: int = 0, lora_alpha: float | None = None
) -> Model:
    """Add an untrained branch in place, with a LoRA if it has a rank, and freeze all else. Alpha defaults to the rank.

    The transformer then also takes `events` and `frame_times`. Without them it gives stock's result.
    """
    alpha = (lora_rank or 1) if lora_alpha is None else lora_alpha
    try:
        design = AdapterDesign.model_validate(
            PAPER_DESIGN | {"event_preset": preset, "lora_rank": lora_rank, "lora_alpha": alpha}
        )
    except ValidationError as error:
        raise InputError(describe(error)) from None
    _add_adapter(unwrap_module(transformer), design)
    return transformer


def save_event_adapter(transformer: nn.Module, folder: str | Path, base: str | None = None) -> None:
    """Write a new folder. `base` names the model in messages; by default it is where the model was loaded from."""
    model, folder = unwrap_module(transformer), Path(folder).expanduser()
    host, design = host_of(model), design_of(model)
    shape = {key: model.config[key] for key in host.shape_keys}
    header = AdapterConfig(host=host.name, base=base or _base_name(model), base_shape=shape, design=design)
    save_adapter(folder, header, adapter_tensors(model))


def load_event_adapter(transformer: Model, adapter: str | Path, allow_other_base: bool = False) -> Model:
    """Load an adapter's folder in place, instead of any other. One that is refused changes nothing."""
    model = unwrap_module(transformer)
    folder, header = find_adapter(adapter, host_of(model).name)
    load_adapter(model, folder, header, f"this {type(model).__name__}", allow_other_base, _add_adapter)
    return transformer


def _add_adapter(model: Any, design: AdapterDesign) -> None:
    host = host_of(model)
    attach_branch(model, host, None if design.event_preset == "flat" else BINDINGS[design.event_preset]())
    # Fused projections would miss the LoRA. CogVideoX's own way to undo them fails unless there are some.
    if getattr(model, "original_attn_processors", None):
        model.unfuse_qkv_projections()
    AttentionMixin.unfuse_qkv_projections(model)
    complete_adapter(model, design, host.lora_targets)


def _base_name(model: Any) -> str:
    """A Hub repo's name, or a local model's folder without the private path to it."""
    source = PurePath(model.config.get("_name_or_path") or "an unnamed model")
    source = source.parent if source.name == "transformer" else source
    if source.parent.name == "snapshots":  # the Hub's cache: models--owner--name/snapshots/commit
        return source.parents[1].name.removeprefix("models--").replace("--", "/")
    return source.name if source.is_absolute() else source.as_posix()
