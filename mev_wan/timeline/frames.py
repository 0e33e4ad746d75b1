"""Where frames sit in time, and which event each one shows."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mev_wan.errors import InputError
from mev_wan.timeline.events import Timeline


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}")


def nearest_frame_count(seconds: float, fps: float, stride: int = 4) -> int:
    """The count of the form stride·n + 1 nearest to seconds·fps. A tie goes to the longer video."""
    check_positive(seconds=seconds, fps=fps, stride=stride)
    return stride * max(0, math.floor((seconds * fps - 1) / stride + 0.5)) + 1


def pixel_frame_times(num_frames: int, fps: float) -> NDArray[np.float64]:
    """Frame i sits at (i + ½)/fps."""
    check_positive(num_frames=num_frames, fps=fps)
    return (np.arange(num_frames, dtype=np.float64) + 0.5) / fps


def latent_frame_times(num_frames: int, fps: float, stride: int = 4) -> NDArray[np.float64]:
    """The centre of what each latent frame holds: pixel frame 0 alone, then `stride` pixel frames each."""
    check_positive(stride=stride)
    times = pixel_frame_times(num_frames, fps)
    if spare := (num_frames - 1) % stride:
        below = num_frames - spare
        raise InputError(f"num_frames must be {stride}n+1, such as {below} or {below + stride}, not {num_frames}")
    return np.concatenate([times[:1], times[1:].reshape(-1, stride).mean(axis=1)])


def latent_position(frame: float, stride: int = 4) -> float:
    """Where a pixel frame lies among the latent frames: n at the centre of latent frame n, after the first."""
    return (frame + (stride - 1) / 2) / stride


def frame_event_indices(timeline: Timeline, times: ArrayLike) -> NDArray[np.int64]:
    """The index in `timeline.events` of what plays at each time: −1 in a gap, the latest starter in an overlap."""
    return _playing(np.array([(event.start, event.end) for event in timeline.events]), np.asarray(times))


def allocate_frames(durations: Sequence[float], total: int) -> list[int]:
    """Share out exactly `total` frames in proportion to `durations`, at least one each."""
    if len(durations) == 0:
        raise InputError("there are no durations to share frames between")
    for duration in durations:
        check_positive(duration=duration)
    edges = np.cumsum([0.0, *durations])
    spans = np.stack([edges[:-1], edges[1:]], axis=1) / edges[-1]
    return np.bincount(bind_frames(spans, total), minlength=len(durations)).tolist()


def bind_frames(spans: NDArray[np.float64], num_frames: int) -> NDArray[np.int64]:
    """Each frame's event, for spans [E,2] given as fractions of the video.

    An event too short to hold a frame's centre takes the nearest frame that its owner can spare.
    """
    if num_frames < len(spans):
        raise InputError(f"{len(spans)} events need at least {len(spans)} frames, not {num_frames}")
    centres = pixel_frame_times(num_frames, 1)
    spans = (spans * num_frames).round(9)  # so that rounding error does not decide a boundary on a centre
    owners = _playing(spans, centres)
    short = np.flatnonzero(np.searchsorted(centres, spans[:, 0]) == np.searchsorted(centres, spans[:, 1]))
    for event in short:
        spare = (owners < 0) | (np.bincount(owners + 1)[owners + 1] > 1)
        owners[np.where(spare, abs(centres - spans[event].mean()), np.inf).argmin()] = event
    owners[np.isin(owners, short)] = short  # neighbours that competed for one frame stay in order
    return owners


def _playing(spans: NDArray[np.float64], times: NDArray[np.float64]) -> NDArray[np.int64]:
    owners = np.full(times.shape, -1, dtype=np.int64)
    # Later writes win. Of two that start together the shorter comes last, or it would never show.
    for event in np.lexsort((-spans[:, 1], spans[:, 0])):
        owners[(spans[event, 0] <= times) & (times < spans[event, 1])] = event
    return owners
