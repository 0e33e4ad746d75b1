"""Event-conditioned video diffusion. Names load on first use, so that importing one layer stays cheap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mev_wan.errors import InputError
    from mev_wan.models.hosts import add_event_branch, load_event_adapter, run_timeline, save_event_adapter
    from mev_wan.models.wan_pipeline import MEVWanPipeline
    from mev_wan.models.wan_transformer import MEVWanTransformer3DModel
    from mev_wan.timeline import Event, Timeline, read_timeline

__all__ = [
    "Event",
    "InputError",
    "MEVWanPipeline",
    "MEVWanTransformer3DModel",
    "Timeline",
    "add_event_branch",
    "load_event_adapter",
    "read_timeline",
    "run_timeline",
    "save_event_adapter",
]

_HOMES = {
    "Event": "timeline",
    "InputError": "errors",
    "MEVWanPipeline": "models.wan_pipeline",
    "MEVWanTransformer3DModel": "models.wan_transformer",
    "Timeline": "timeline",
    "add_event_branch": "models.hosts",
    "load_event_adapter": "models.hosts",
    "read_timeline": "timeline",
    "run_timeline": "models.hosts",
    "save_event_adapter": "models.hosts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mev_wan' has no attribute {name!r}")
    return getattr(import_module(f"mev_wan.{_HOMES[name]}"), name)
