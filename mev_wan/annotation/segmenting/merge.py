"""The merge stage: several annotators' files in, their consensus out."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mev_wan.annotation.segmenting.consensus import TOLERANCE, Consensus, find_consensus
from mev_wan.annotation.segmenting.names import group_by_video
from mev_wan.annotation.stage import read_input
from mev_wan.data import Skipped
from mev_wan.errors import InputError
from mev_wan.progress import track


class Merged(NamedTuple):
    videos: list[Consensus]
    skipped: list[Skipped]

    @property
    def agreement(self) -> float:
        """Boundary F1 between annotators, pooled over their pairs and the videos."""
        marked = sum(video.pair_boundaries for video in self.videos)
        return 2 * sum(video.pair_matches for video in self.videos) / marked if marked else 1.0


def merge_files(paths: Sequence[Path], tolerance: float = TOLERANCE, time_unit: str | None = None) -> Merged:
    """Each path is one annotator's file or folder, of any number of videos. A video needs two annotators."""
    if not 0 <= tolerance < float("inf"):
        raise InputError(f"the tolerance must be 0 seconds or more, not {tolerance}")
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path}: is given twice, but an annotator has one vote")
        seen.add(path.resolve())
    files = [(str(path), read_input(path, time_unit)) for path in track(sorted(paths), "Reading", delay=2)]
    groups, skipped = group_by_video(files)
    if all(len(takes) < 2 for takes in groups.values()):
        raise InputError(
            f"no video is named by two of the files, which name {', '.join(list(groups)[:3])}. Give each annotator's "
            "file or folder; a table with no video column describes the video that it is named after, as in "
            "ann/clip.mp4.csv and bob/clip.mp4.csv"
        )
    videos = []
    for id, takes in track(groups.items(), "Merging", delay=2):
        try:
            if len(takes) < 2:
                raise InputError(f"only {files[min(takes)][0]} annotates it")
            videos.append(find_consensus(id, list(takes.values()), tolerance))
        except InputError as error:
            skipped.append(Skipped(id, str(error)))
    return Merged(videos, skipped)
