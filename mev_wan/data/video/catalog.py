"""Finding media by name among a folder's loose files and tar shards."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from threading import Lock

from mev_wan.data.video.media import COMMON_SUFFIXES, VIDEO_SUFFIXES, Media, fold_name, index_shard
from mev_wan.errors import InputError

# A name with no suffix finds these only if there is no common video: they may be a camera's original or a thumbnail.
_RARER_SUFFIXES = (VIDEO_SUFFIXES - COMMON_SUFFIXES) | {".gif", ".webp"}


class Catalog:
    """Lists the folder at once, and indexes each shard the first time that it is needed. Thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = sorted(path for path in folder.rglob("*") if not path.is_dir())
        self._shard_paths = [path for path in files if path.suffix.lower() == ".tar"]
        self._loose = _Names({path.relative_to(folder).as_posix(): Media(path) for path in files}, folder.name)
        self._shards: dict[Path, tuple[_Names, str | None]] = {}
        self._lock = Lock()

    def find(self, name: str, shard: str | None = None, other_name: str | None = None) -> Media:
        """`name` in `shard` if that is here; else a loose file under either name; else `name` in any shard."""
        paths = [path for path in self._shard_paths if shard and path.name == posixpath.basename(shard)]
        found = [] if paths else self._loose.get(name) or self._loose.get(other_name or name)
        faults = []
        if not found:
            if shard and not paths:
                raise InputError(f"{self._folder}: has neither {name} nor its shard, {shard}")
            for path in paths or self._shard_paths:
                names, fault = self._index(path)
                found = found + names.get(name)
                faults += [f"; {path.name} {fault}"] if fault else []
        if not found:
            faults += [f"; it has {media.path.name}" for media in self._loose.get(posixpath.splitext(name)[0])]
            raise InputError(f"{paths[0] if paths else self._folder}: has no video named {name}{''.join(faults[:3])}")
        if len(found) > 1:
            raise InputError(f"{self._folder}: {name} could be {found[0]} or {found[1]}")
        return found[0]

    def _index(self, path: Path) -> tuple["_Names", str | None]:
        with self._lock:
            if path not in self._shards:
                members, fault = index_shard(path)
                self._shards[path] = _Names(members), fault
            return self._shards[path]


class _Names:
    """Media by path or file name, with or without its video suffix. The closest spelling wins."""

    def __init__(self, media: Mapping[str, Media], folder: str = "") -> None:
        self._full = media
        self._exact: dict[str, list[Media]] = defaultdict(list)
        self._folded: dict[str, list[Media]] = defaultdict(list)
        self._rarer: dict[str, list[Media]] = defaultdict(list)
        for name, item in media.items():
            stem, suffix = posixpath.splitext(name)
            for bare in {stem, posixpath.basename(stem), posixpath.join(folder, stem)}:
                for spelling in (bare + suffix, bare) if suffix.lower() in COMMON_SUFFIXES else (bare + suffix,):
                    self._exact[spelling].append(item)
                    self._folded[fold_name(spelling)].append(item)
                if suffix.lower() in _RARER_SUFFIXES:
                    self._rarer[fold_name(bare)].append(item)

    def get(self, name: str) -> list[Media]:
        name = posixpath.normpath(name.replace("\\", "/")) if name not in self._full else name
        if name in self._full:
            return [self._full[name]]
        return self._exact.get(name) or self._folded.get(fold_name(name)) or self._rarer.get(fold_name(name), [])
