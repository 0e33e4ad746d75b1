"""Many overlapping clips of one take, from one pass over its files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mev_wan.data.annotations.takes import Take
from mev_wan.data.footage import Footage

OPEN_PIXELS = 2**29  # 1.5 GiB: 16 clips of 81×480×832, where at most 14 groups of 2–5 events hold any one event


def read_clips(
    footage: Footage, take: Take, times: Sequence[NDArray[np.float64]], height: int, width: int
) -> Iterator[tuple[int, list[NDArray[np.uint8]]]]:
    """(i, the frames at the ascending seconds `times[i]`), as each clip ends. Clips share their frames' arrays."""
    for clips in _passes(times, OPEN_PIXELS // (height * width)):
        requests = sorted((time, clip) for clip in clips for time in times[clip].tolist())
        frames = footage.stream(take, [time for time, _ in requests], height, width)
        begun: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        for (_, clip), pixels in zip(requests, frames, strict=True):
            begun[clip].append(pixels)
            if len(begun[clip]) == len(times[clip]):
                yield clip, begun.pop(clip)


def _passes(times: Sequence[NDArray[np.float64]], max_frames: int) -> Iterator[list[int]]:
    """The clips for each decoding pass. A clip is put off if it and those it overlaps would exceed `max_frames`."""
    waiting = sorted(range(len(times)), key=lambda clip: times[clip][0])
    while waiting:
        taken: list[int] = []
        later: list[int] = []
        held: list[int] = []
        for clip in waiting:
            held = [other for other in held if times[other][-1] >= times[clip][0]]
            if held and sum(len(times[other]) for other in [*held, clip]) > max_frames:
                later.append(clip)
            else:
                held.append(clip)
                taken.append(clip)
        yield taken
        waiting = later
