"""The event branch in diffusers' other video transformers, which keep their own classes and pipelines."""

from mev_wan.models.hosts.adapters import add_event_branch, load_event_adapter, save_event_adapter
from mev_wan.models.hosts.descriptions import Host, register_host
from mev_wan.models.hosts.pipelines import encode_timelines, run_timeline

__all__ = [
    "Host",
    "add_event_branch",
    "encode_timelines",
    "load_event_adapter",
    "register_host",
    "run_timeline",
    "save_event_adapter",
]
