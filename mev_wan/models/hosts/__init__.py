"""Timelines in diffusers' video transformers, which keep their own classes and pipelines."""

from mev_wan.models.hosts.adapters import add_event_branch, load_event_adapter, save_event_adapter
from mev_wan.models.hosts.captions import encode_timelines
from mev_wan.models.hosts.check import check_host
from mev_wan.models.hosts.descriptions import Host, register_host
from mev_wan.models.hosts.flow import predict_flow
from mev_wan.models.hosts.pipelines import run_timeline

__all__ = [
    "Host",
    "add_event_branch",
    "check_host",
    "encode_timelines",
    "load_event_adapter",
    "predict_flow",
    "register_host",
    "run_timeline",
    "save_event_adapter",
]
