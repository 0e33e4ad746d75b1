"""From annotated footage to a cache of latents, and from the cache to an adapter."""

from typing import TYPE_CHECKING

from mev_wan.lazy import lazy_names

if TYPE_CHECKING:
    from mev_wan.training.batch import EventBatch
    from mev_wan.training.data import EventDataModule
    from mev_wan.training.module import EventFlowMatching

__getattr__, __all__ = lazy_names(
    __name__, {"batch": ["EventBatch"], "data": ["EventDataModule"], "module": ["EventFlowMatching"]}
)
