"""Times the decoding of a release's groups, as `prepare` does it, against a plain PyAV loop over the groups.

Both put each group in a reused uint8 array, with the same size, scaler and threads, and must agree on every
pixel. The plain loop opens only the files that a group needs, seeks in a whole video, stops at the last frame that it
needs, and converts each such frame once. Run `python -m benchmarks.studies.decode_groups RELEASE`.
"""

import argparse
import time
import zlib
from collections.abc import Iterator
from statistics import median

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mev_wan.data import Footage, Take, read_annotations
from mev_wan.data.footage import read_clips
from mev_wan.data.video.media import Media
from mev_wan.data.video.picture import PLANAR_RGB, SCALER
from mev_wan.timeline import event_groups, frame_event_indices
from mev_wan.training.cache.sources import find_annotations, find_videos


def ours(footage: Footage, take: Take, clips: list[np.ndarray], clip: np.ndarray) -> Iterator[np.ndarray]:
    return (np.stack(frames, out=clip) for _, frames in read_clips(footage, take, clips, *clip.shape[1:3]))


def plain(footage: Footage, take: Take, clips: list[np.ndarray], clip: np.ndarray) -> Iterator[np.ndarray]:
    files, whole = footage.media(take), footage.is_whole(take)
    for times in clips:
        owners = np.zeros(len(times), int) if whole else frame_event_indices(take.timeline, times)
        for owner in np.unique(owners):
            start = 0.0 if whole else take.timeline.events[owner].start
            _fill(clip, [(row, times[row] - start) for row in np.flatnonzero(owners == owner).tolist()], files[owner])
        yield clip


def _fill(clip: np.ndarray, wanted: list[tuple[int, float]], media: Media) -> None:
    height, width = clip.shape[1:3]
    reformatter = VideoReformatter()

    def convert(frame: av.VideoFrame) -> np.ndarray:
        scale = max(height / frame.height, width / frame.width)
        size = round(frame.width * scale), round(frame.height * scale)
        pixels = reformatter.reformat(frame, *size, PLANAR_RGB, interpolation=SCALER, threads=1).to_ndarray()
        top, left = (size[1] - height) // 2, (size[0] - width) // 2
        return pixels[top : top + height, left : left + width]

    with media.open() as file, av.open(file, "r") as container:
        stream = container.streams.video[0]
        tick, origin = float(stream.time_base or 0), stream.start_time or 0
        container.seek(origin + int(wanted[0][1] / tick), stream=stream)
        for frame in container.decode(stream):
            until = ((frame.pts or 0) + frame.duration - origin) * tick
            if rows := [row for row, second in wanted if second + 1e-6 < until]:
                clip[rows] = convert(frame)
                if not (wanted := wanted[len(rows) :]):
                    return
        clip[[row for row, _ in wanted]] = convert(frame)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="a release's folder: upright video with square pixels, and no gaps")
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--width", type=int, default=832)
    parser.add_argument("--num-frames", type=int, default=81)
    parser.add_argument("--takes", type=int, default=8, help="the first so many")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    footage = Footage(find_videos(arguments.release))
    work = [
        (take, [group.source_times(arguments.num_frames) for group in event_groups(take.timeline)])
        for take in read_annotations(find_annotations(arguments.release))[: arguments.takes]
    ]
    size, methods = (arguments.height, arguments.width), (plain, ours)
    buffer = np.empty((arguments.num_frames, *size, 3), np.uint8)
    for take, clips in work:  # this also warms the page cache and the shards' indexes
        first, second = (sorted(zlib.crc32(clip.data) for clip in way(footage, take, clips, buffer)) for way in methods)
        if first != second:
            raise SystemExit(f"take {take.id}: the two methods give different pixels")

    seconds = np.zeros((len(methods), arguments.repeats, 2))
    for repeat in range(arguments.repeats):
        for take, clips in work:
            for index in (0, 1) if repeat % 2 else (1, 0):
                wall, cpu = time.perf_counter(), time.process_time()
                for _ in methods[index](footage, take, clips, buffer):
                    pass
                seconds[index, repeat] += time.perf_counter() - wall, time.process_time() - cpu

    groups = sum(len(clips) for _, clips in work)
    print(f"{groups} groups from {len(work)} takes, at {arguments.num_frames}×{size[0]}×{size[1]}; the same pixels")
    for name, (theirs, mine) in zip(("wall", "CPU"), seconds.transpose(2, 0, 1), strict=True):
        ratios = theirs / mine
        print(
            f"{name:4} plain {median(theirs):.2f} s, ours {median(mine):.2f} s: "
            f"{median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f} over {len(ratios)} repeats)"
        )


if __name__ == "__main__":
    main()
