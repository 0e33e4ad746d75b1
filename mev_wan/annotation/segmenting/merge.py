"""The merge stage: several annotators' files in, their consensus out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mev_wan.annotation.inputs import read_input
from mev_wan.annotation.segmenting.consensus import TOLERANCE, Consensus, find_consensus
from mev_wan.annotation.segmenting.names import group_by_video
from mev_wan.annotation.segmenting.projects import unopened
from mev_wan.annotation.sources import SUFFIXES
from mev_wan.data import Skipped, Take
from mev_wan.errors import InputError
from mev_wan.progress import track

TABLES = (".csv", ".tsv", ".txt")

Files = list[tuple[str, list[Take]]]


class Merged(NamedTuple):
    videos: list[Consensus]
    skipped: list[Skipped]
    assumed: list[str]  # tables that name no video, and were taken to describe the only one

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
    files: Files = []
    unseen = []
    for path in track(sorted(paths), "Reading", delay=2):
        given = read_input(path, time_unit)
        ids = unopened(path, {take.id for take in given})
        unseen += [Skipped(f"{path}: {id}", "was never saved in LosslessCut, so it is no vote") for id in sorted(ids)]
        files.append((str(path), [take for take in given if take.id not in ids]))
    files, assumed = _name_tables(files)
    groups, skipped = group_by_video(files)
    if all(len(takes) < 2 for takes in groups.values()):
        if unseen:
            raise InputError(f"no video has two votes. {unseen[0]}")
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
    return Merged(videos, skipped + unseen, assumed)


def _name_tables(files: Files) -> tuple[Files, list[str]]:
    """In `ann.csv bob.csv cai.llc` the tables are named after people, as no other file knows a video by those names."""
    groups, _ = group_by_video(files)
    nameless = [
        index
        for index, (path, takes) in enumerate(files)
        if Path(path).suffix.lower() in TABLES
        and [take.id for take in takes] == [Path(path).stem]
        and Path(Path(path).stem).suffix.lower() not in SUFFIXES
    ]
    named = [id for id, takes in groups.items() if not takes.keys() <= set(nameless)]
    if not nameless or len(named) > 1 or len(groups) < len(named) + len(nameless):
        return files, []
    id = min(named or groups)
    renamed = [
        (path, [replace(takes[0], id=id)] if index in nameless else takes) for index, (path, takes) in enumerate(files)
    ]
    return renamed, [files[index][0] for index in nameless]
