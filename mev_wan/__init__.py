"""Event-conditioned video diffusion: write a timeline, and get one video in which each event happens on time."""

from typing import TYPE_CHECKING

from mev_wan.lazy import lazy_names

if TYPE_CHECKING:
    from mev_wan.errors import InputError
    from mev_wan.generation.generate import generate
    from mev_wan.models.hosts import add_event_branch, load_event_adapter, run_timeline, save_event_adapter
    from mev_wan.models.wan.pipeline import MEVWanPipeline
    from mev_wan.models.wan.transformer import MEVWanTransformer3DModel
    from mev_wan.timeline import Event, Keyframe, Timeline, read_timeline

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "errors": ["InputError"],
        "generation.generate": ["generate"],
        "models.hosts": ["add_event_branch", "load_event_adapter", "run_timeline", "save_event_adapter"],
        "models.wan.pipeline": ["MEVWanPipeline"],
        "models.wan.transformer": ["MEVWanTransformer3DModel"],
        "timeline": ["Event", "Keyframe", "Timeline", "read_timeline"],
    },
)
