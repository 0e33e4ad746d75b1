"""Annotations, video files, and the footage that joins them. Imports no torch."""

from mev_wan.data.annotations.labels import Subset
from mev_wan.data.annotations.read import read_annotations
from mev_wan.data.annotations.takes import UNCAPTIONED, EventRecord, Skipped, Take
from mev_wan.data.annotations.write import write_annotations
from mev_wan.data.footage import Footage
from mev_wan.data.names import read_exclusions
from mev_wan.data.splits import Splits, update_splits
from mev_wan.data.video.read import read_video
from mev_wan.data.video.write import write_video

__all__ = [
    "UNCAPTIONED",
    "EventRecord",
    "Footage",
    "Skipped",
    "Splits",
    "Subset",
    "Take",
    "read_annotations",
    "read_exclusions",
    "read_video",
    "update_splits",
    "write_annotations",
    "write_video",
]
