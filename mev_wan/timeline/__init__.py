"""Timelines, their files, and the groups of events that become training samples. Imports no torch."""

from mev_wan.timeline.events import Event, Keyframe, Timeline
from mev_wan.timeline.files import NamedTimeline, read_timeline, read_timelines
from mev_wan.timeline.frames import (
    allocate_frames,
    frame_event_indices,
    latent_frame_times,
    nearest_frame_count,
    pixel_frame_times,
)
from mev_wan.timeline.groups import EventGroup, GroupLayout, event_groups

__all__ = [
    "Event",
    "EventGroup",
    "GroupLayout",
    "Keyframe",
    "NamedTimeline",
    "Timeline",
    "allocate_frames",
    "event_groups",
    "frame_event_indices",
    "latent_frame_times",
    "nearest_frame_count",
    "pixel_frame_times",
    "read_timeline",
    "read_timelines",
]
