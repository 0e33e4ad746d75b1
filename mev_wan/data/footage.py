"""An annotated video's frames, whether it is stored as one video or as one file for each event."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mev_wan.data.annotations.mev_metadata import read_members
from mev_wan.data.annotations.takes import SOURCE_VIDEO, Skipped, Take, skipping
from mev_wan.data.video.catalog import Catalog
from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import VIDEO_SUFFIXES, Media
from mev_wan.data.video.picture import corrections
from mev_wan.data.video.read import frames_at
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline import Timeline, frame_event_indices
from mev_wan.timeline.frames import check_positive

_INSIDE = 1e-3  # seconds before an event's end: a file may run on past it
OPEN_PIXELS = 2**29  # 1.5 GiB: 16 clips of 81×480×832, where at most 14 groups of 2–5 events hold any one event


def videos_folder(footage: Path) -> Path:
    return footage / "videos" if (footage / "videos").is_dir() else footage


class Footage:
    """`videos_dir` is a release's root, its folder of tar shards, or a folder of loose files. Thread-safe.

    Where it has a `videos/` folder only that is searched, unless clips may lie `beside` their annotations.
    """

    def __init__(self, videos_dir: str | Path, *, beside: bool = False) -> None:
        given = Path(videos_dir).absolute()
        if not given.is_dir():
            raise InputError(f"{videos_dir}: not a folder")
        has_clips = beside and any(file.suffix.lower() in VIDEO_SUFFIXES for file in given.iterdir())
        folder = given if has_clips else videos_folder(given)
        places = product((given, folder.parent), ("events.csv", "events.parquet"))
        tables = [table for root, name in places if (table := root / "metadata" / name).exists()]
        self._members = read_members(tables[0]) if tables else {}
        self._catalog = Catalog(folder)

    def read(self, take: Take, times: ArrayLike, height: int, width: int) -> NDArray[np.uint8]:
        """uint8 [T,height,width,3] at ascending source seconds, resized to cover and centre-cropped."""
        check_positive(height=height, width=width)
        return np.fromiter(self.stream(take, times, height, width), np.dtype((np.uint8, (height, width, 3))))

    def stream(self, take: Take, times: ArrayLike, height: int, width: int) -> Iterator[NDArray[np.uint8]]:
        """`read`, a frame at a time. Each file is decoded once, and times that show one picture get one array."""
        seconds = np.asarray(times, dtype=np.float64)
        if seconds.ndim != 1 or not np.isfinite(seconds).all() or (np.diff(seconds, prepend=0.0) < 0).any():
            raise InputError(f"take {take.id}: times must be a list of seconds, ascending from 0")
        readers = {}
        if files := self._event_files(take):
            owners = _nearest_events(take.timeline, seconds).tolist()
            for index in set(owners):
                event = take.timeline.events[index]
                inside = (seconds[np.equal(owners, index)] - event.start).clip(0, max(0, event.duration - _INSIDE))
                readers[index] = frames_at(files[index], inside.tolist(), (height, width), event.duration)
        else:
            owners = [0] * len(seconds)
            readers[0] = frames_at(self._whole_video(take), seconds.tolist(), (height, width), seconds.max(initial=0))
        last_rows = {owner: row for row, owner in enumerate(owners)}
        for row, owner in enumerate(owners):
            pixels = next(readers[owner])
            if row == last_rows[owner]:
                next(readers[owner], None)  # checks the file's length, and closes it
            yield pixels

    def media(self, take: Take) -> list[Media]:
        return self._event_files(take) or [self._whole_video(take)]

    def fingerprint(self, take: Take) -> str:
        """The SHA-256 of the take's one file, or of its files' digests. Paths and dates do not affect it."""
        digests = [media.sha256() for media in self.media(take)]
        return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest() if digests[1:] else digests[0]

    def fingerprints(self, takes: Iterable[Take]) -> tuple[dict[str, str], list[Skipped]]:
        """By id, and the takes whose files cannot be read."""
        hashes, faults = {}, list[Skipped]()
        for take in track(takes, "Hashing videos"):
            with skipping(take.id, faults):
                hashes[take.id] = self.fingerprint(take)
        return hashes, faults

    def size(self, take: Take) -> tuple[int, int]:
        """The height and width at which a player shows the take's first frame."""
        (first,) = frames_at(self.media(take)[0], [0.0])
        return first.shape[0], first.shape[1]

    def corrections(self, take: Take) -> list[tuple[int, str]]:
        """With the index of its file, each step that reading adds to a plain decode, such as deinterlacing."""
        return [(index, step) for index, media in enumerate(self.media(take)) for step in corrections(media)]

    def is_whole(self, take: Take) -> bool:
        """Whether the take is one video, and not one file for each event."""
        return not self._event_files(take)

    def seconds(self, take: Take) -> float | None:
        """How long a take's whole video really lasts, if it has one."""
        return video_seconds(self._whole_video(take)) if self.is_whole(take) else None

    def unfilmed_seconds(self, take: Take, start: float, end: float) -> float:
        """How much of this stretch lies between per-event files, where `read` can only hold a frame."""
        missing = take.unannotated_seconds(start, min(end, take.timeline.duration))
        return 0.0 if not missing or self.is_whole(take) else missing

    def _whole_video(self, take: Take) -> Media:
        source = take.fields.get(SOURCE_VIDEO)
        return self._catalog.find(take.id, other_name=source if isinstance(source, str) else None)

    def _event_files(self, take: Take) -> list[Media]:
        """One for each event, or none when the take is one whole video."""
        members = [self._members.get((take.id, one.event_id), (one.filename, "")) for one in take.records]
        if not any(name for name, _ in members):
            return []
        files = []
        starts: dict[Media, float] = {}
        for (event, record), (name, shard) in zip(take.events_with_records, members, strict=True):
            if not name:
                raise InputError(f"take {take.id}: the event at {event.start} s names no file, though others do")
            media = self._catalog.find(name, shard, record.filename)
            if starts.setdefault(media, event.start) != event.start:
                raise InputError(
                    f"{media}: named by the events at {starts[media]} s and {event.start} s, but a file starts with "
                    f"its event; for one whole video, drop the filenames and name it after the take, {take.id}"
                )
            files.append(media)
        return files


def _nearest_events(timeline: Timeline, times: NDArray[np.float64]) -> NDArray[np.int64]:
    owners = frame_event_indices(timeline, times)
    starts, ends = np.array([(event.start, event.end) for event in timeline.events]).T
    in_gaps = times[owners < 0, None]
    owners[owners < 0] = np.maximum(starts - in_gaps, in_gaps - ends).argmin(axis=1)
    return owners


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
