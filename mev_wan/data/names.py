"""The names that people give one video: its hash, or its id in any letter case, with or without folders and suffix."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from mev_wan.data.annotations.takes import Skipped, Take
from mev_wan.data.video.media import VIDEO_SUFFIXES, fold_name
from mev_wan.errors import located
from mev_wan.files.documents import open_text

MAX_FOLDERS = 16
MAX_LIST_BYTES = 64 << 20

_COMMENT = re.compile(r"(?:^|\s)#.*")  # so that `take#2` can be an id
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})(?: [ *].+)?", re.IGNORECASE)  # or a line of `sha256sum`


def read_exclusions(path: str | Path) -> set[str]:
    """Video ids or content hashes, one a line. `#` at a line's start or after a space begins a comment."""
    with located(path), open_text(Path(path), MAX_LIST_BYTES) as file:
        return {plain_hash(entry) for line in file if (entry := _COMMENT.sub("", line).strip())}


def plain_hash(entry: str) -> str:
    """A SHA-256 as hashlib spells it. Anything else is left alone."""
    return match[1].lower() if (match := _SHA256.fullmatch(entry)) else entry


def is_video_file(name: object) -> bool:
    return isinstance(name, str) and name.strip().lower().endswith(tuple(VIDEO_SUFFIXES))


def name_keys(id: str) -> set[str]:
    """What to record of a video's id, so that `search_keys` finds it by another name even if the record is hashed."""
    (whole, *tails), suffix = _tails(fold_name(id))
    return {id, whole + suffix, *(f"*/{tail}{suffix}" for tail in tails)}


def search_keys(name: str) -> set[str]:
    """Keys that match the `name_keys` of any id whose folders and suffix do not contradict `name`."""
    keys = {name}
    for spelling in (name, fold_name(name)):  # older records hold an id only as it was written
        tails, suffix = _tails(spelling)
        possible = {suffix, suffix.lower()} if suffix else VIDEO_SUFFIXES
        suffixes = {"", *possible, *map(str.upper, possible)}
        keys.update(stem + ending for stem in (f"*/{tails[0]}", *tails) for ending in suffixes)
    return keys


class IdFinder:
    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = defaultdict(list)
        for id in ids:
            for key in name_keys(id):
                self._ids[key].append(id)

    def find(self, entry: str) -> list[str]:
        """Of the ids that an entry in a list could mean, those that share the most folders with it, then its suffix."""
        tails, suffix = _tails(name := fold_name(entry.strip("\"',; \t")))
        found = {id: _tails(fold_name(id)) for key in search_keys(name) for id in self._ids.get(key, ())}
        scores = {id: (min(len(tails), len(own)), suffix == ending) for id, (own, ending) in found.items()}
        best = max(scores.values(), default=None)
        return sorted(id for id, score in scores.items() if score == best)


def _tails(name: str) -> tuple[list[str], str]:
    """The path without its video suffix, then with ever fewer folders; and that suffix."""
    path = posixpath.normpath(name.replace("\\", "/"))
    stem, suffix = posixpath.splitext(path) if is_video_file(path) else (path, "")
    parts = stem.split("/")[-MAX_FOLDERS:]
    return ["/".join(parts[first:]) for first in range(len(parts))], suffix


def group_by_video(files: Sequence[tuple[str, Sequence[Take]]]) -> tuple[dict[str, dict[int, Take]], list[Skipped]]:
    """For each video, under its fullest id, its take in each file, by the file's index.

    An id may lack the folders or the suffix that another has, if only one video fits it. Letter case is free.
    """
    ids = {take.id for _, takes in files for take in takes}
    spellings = {fold_name(id): id for id in sorted(ids, reverse=True)}
    # Two ids in one file are two videos, however alike.
    holders: dict[str, set[int]] = defaultdict(set)
    for index, (_, takes) in enumerate(files):
        for take in takes:
            holders[fold_name(take.id)].add(index)
    fuller: dict[str, list[str]] = defaultdict(list)
    for name in spellings:
        tails, suffix = _tails(name)
        for short in {tail + ending for tail in tails for ending in (suffix, "")} - {name}:
            if short in spellings and holders[short].isdisjoint(holders[name]):
                fuller[short].append(name)

    groups: dict[str, dict[int, Take]] = defaultdict(dict)
    skipped = []
    for index, (label, takes) in enumerate(files):
        for take in takes:
            name = fold_name(take.id)
            fits = sorted(spellings[other] for other in fuller.get(name, [name]) if other not in fuller)
            if len(fits) > 1:
                skipped.append(Skipped(f"{label}: {take.id}", f"could be {fits[0]} or {fits[1]}"))
            elif (first := groups[fits[0]].setdefault(index, take)) is not take:
                skipped.append(Skipped(f"{label}: {take.id}", f"names the same video as {first.id}"))
    return dict(sorted(groups.items())), skipped
