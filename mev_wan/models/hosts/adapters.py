"""Adding, saving and loading any host's adapter. Each call takes a transformer, or a pipeline that holds one or two."""

from pathlib import Path, PurePath
from typing import Any, TypeVar

from diffusers.models.attention import AttentionMixin

from mev_wan.errors import InputError, checked
from mev_wan.models.adapters.bindings import set_bindings
from mev_wan.models.adapters.branch import new_branch
from mev_wan.models.adapters.lora import remove_lora
from mev_wan.models.adapters.settings import AdapterDesign, find_adapter
from mev_wan.models.adapters.weights import adapter_tensors, complete_adapter, config_of, load_adapter, save_adapter
from mev_wan.models.hosts.check import tried_host
from mev_wan.models.hosts.descriptions import host_of, transformers_of
from mev_wan.models.hosts.passes import accept_events
from mev_wan.models.offload import is_offloaded

Model = TypeVar("Model")


def add_event_branch(
    transformer: Model, preset: str = "default", *, lora_rank: int = 0, lora_alpha: float | None = None, **design: Any
) -> Model:
    """Add an untrained branch in place, with a LoRA if it has a rank, and freeze all else. Alpha defaults to the rank.

    `preset` names a binding, with any arguments: "mine(width=2)".
    The transformer then also takes `events` and `frame_times`. Without them it gives the result that it gave before.
    `design` holds other fields of `AdapterDesign`, such as `branch_rank` or `captions_in_text`.
    """
    models = transformers_of(transformer)
    if any(map(is_offloaded, models)):
        raise InputError("add the event branch before enabling offload or layerwise casting")
    usual: dict[str, Any] = {"event_preset": preset, "lora_rank": lora_rank, "given_frames": False}
    usual["lora_alpha"] = (lora_rank or 1) if lora_alpha is None else lora_alpha
    if not design.get("captions_in_text", tried_host(models[0]).has_text_attention(models[0])):
        usual |= {"captions_in_text": False, "branch_rank": None}
    chosen = checked(AdapterDesign, usual | design)
    for model in models:
        _add_adapter(model, chosen)
    return transformer


def save_event_adapter(transformer: Any, folder: str | Path, base: str | None = None) -> None:
    """Write a new folder. `base` names the model in messages; by default it is where the model was loaded from."""
    model, *_ = models = transformers_of(transformer)
    if (host := host_of(model)).takes_timelines(transformer) and base is None:
        return transformer.save_event_adapter(folder)
    header = config_of(model, base or _base_name(model), host.shape_keys, host=host.name)
    save_adapter(Path(folder).expanduser(), header, adapter_tensors(*models))


def load_event_adapter(
    transformer: Model, adapter: str | Path, allow_other_base: bool = False, **hub_options: Any
) -> Model:
    """Load an adapter's folder or Hub repo in place, instead of any other. One that is refused changes nothing."""
    models = transformers_of(transformer)
    if (host := tried_host(models[0])).takes_timelines(transformer):
        transformer.load_event_adapter(adapter, allow_other_base, **hub_options)  # type: ignore[attr-defined]
    else:
        folder, header = find_adapter(adapter, host.name, **hub_options)
        load_adapter(models, folder, header, f"this {type(models[0]).__name__}", allow_other_base, _add_adapter)
    return transformer


def _add_adapter(model: Any, design: AdapterDesign) -> None:
    host, rank = host_of(model), 0 if design.event_preset == "flat" else design.branch_rank
    if host.add_adapter is not None:
        return host.add_adapter(model, design)
    if design.captions_in_text and not host.has_text_attention(model):
        raise InputError(f"{type(model).__name__} has no text cross-attention, so captions_in_text must be false")
    blocks = host.adapted_blocks(model)
    branches = [new_branch(block, rank, model.config, host.text_attention, host.start_from) for block in blocks]
    in_text = design.text_binding if design.captions_in_text else None
    set_bindings(model, None if rank == 0 else design.event_preset, in_text)
    accept_events(model, host)
    for block, branch in zip(blocks, branches, strict=True):
        block.event_attn = branch
    # Fused projections would miss the LoRA. CogVideoX's own way to undo them fails unless there are some.
    if getattr(model, "original_attn_processors", None):
        model.unfuse_qkv_projections()
    AttentionMixin.unfuse_qkv_projections(model)
    complete_adapter(model, design, host.lora_targets)
    if host.control_blocks is not None:
        remove_lora(getattr(model, host.control_blocks))


def _base_name(model: Any) -> str:
    """A Hub repo's name, or a local model's folder without the private path to it."""
    source = PurePath(model.config.get("_name_or_path") or "an unnamed model")
    source = source.parent if source.name == "transformer" else source
    if source.parent.name == "snapshots":  # the Hub's cache: models--owner--name/snapshots/commit
        return source.parents[1].name.removeprefix("models--").replace("--", "/")
    return source.name if source.is_absolute() else source.as_posix()
