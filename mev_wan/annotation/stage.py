"""What every stage shares: work on many items that resumes, shards over ranks, and stops for no bad item.

stage = Stage(out, "score", {"fps": 8})
stage.check(out)
results = stage.run({take.id: take for take in takes}, measure, lambda take: stage.digests(footage.media(take)))
if results:  # None on a rank that finished before the others
    with stage.writing(out) as draft:
        write_annotations(draft, ...)
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel

from mev_wan.annotation.inputs import printable
from mev_wan.annotation.outputs import Outputs
from mev_wan.annotation.shares import share
from mev_wan.data import Skipped
from mev_wan.data.media import Media
from mev_wan.errors import InputError
from mev_wan.files.content import hash_value
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track

Item = TypeVar("Item")


class Kept(BaseModel):
    """A file of the work folder. A fault is kept only for the other ranks to see: the next run tries again."""

    format_version: Literal[1] = 1
    name: str
    result: Any = None
    fault: str | None = None


class Results(NamedTuple):
    done: dict[str, Any]  # by name, in the items' order, as JSON gives them back
    failed: list[Skipped]

    def add(self, kept: Kept) -> None:
        if kept.fault is None:
            self.done[kept.name] = kept.result
        else:
            self.failed.append(Skipped(kept.name, kept.fault))


class Stage(Outputs):
    """`settings` holds everything besides the item that a result depends on, as JSON values."""

    def __init__(self, out: Path, name: str, settings: Mapping[str, Any] | None = None, kind: str = "labels") -> None:
        super().__init__(out, kind)
        self._name, self._settings = name, settings
        self.stopping = Event()  # Ctrl-C reaches only the main thread, so long work in others must watch this

    def run(
        self, items: Mapping[str, Item], work: Callable[[Item], Any], key: Callable[[Item], Any], threads: int = 1
    ) -> Results | None:
        """`work` on this rank's items, except those whose name and `key` have a result already.

        An InputError costs only its item, so open models beforehand. Ranks share only the folder, and none waits:
        the last to finish gets all results, and the others get None.
        """
        return self._with_others(items, self.run_alone(share(items), work, key, threads), key)

    def gather(self, items: Mapping[str, Item], own: Mapping[str, Any], key: Callable[[Item], Any]) -> Results | None:
        """`run`, where this rank has the results for its `share` already. An InputError stands for a fault."""
        results = Results({}, [])
        for name, result in own.items():
            fault = printable(result) if isinstance(result, InputError) else None
            results.add(kept := Kept(name=name, result=None if fault else result, fault=fault))
            if len(own) < len(items):
                with suppress(InputError):  # the other ranks meet the same fault in `key`
                    write_stored(self._path(self._name, self._settings, name, key(items[name])), kept)
        return self._with_others(items, results, key)

    def _with_others(self, items: Mapping[str, Item], own: Results, key: Callable[[Item], Any]) -> Results | None:
        faults, results = dict(own.failed), Results({}, [])
        for name, item in items.items():
            if name in own.done or name in faults:
                kept: Kept | None = Kept(name=name, result=own.done.get(name), fault=faults.get(name))
            else:
                kept = self._outcome(name, item, key, None)
            if kept is None:
                print("This rank's share is done. The last rank to finish writes the output.", file=sys.stderr)
                return None
            results.add(kept)
        return results

    def run_alone(
        self, items: Mapping[str, Item], work: Callable[[Item], Any], key: Callable[[Item], Any], threads: int = 1
    ) -> Results:
        """`run` without ranks, for an earlier step on a `share`."""
        results, pool = Results({}, []), ThreadPoolExecutor(threads)
        try:
            each = (pool.map if threads > 1 else map)(lambda name: self._outcome(name, items[name], key, work), items)
            for kept in track(each, self._name.capitalize(), total=len(items)):
                assert kept is not None
                results.add(kept)
        finally:
            self.stopping.set()
            pool.shutdown(cancel_futures=True)
            self.stopping.clear()
        return results

    def digests(self, files: Iterable[Media]) -> list[str]:
        """Each file's SHA-256. A file is read again only once its size or dates have changed."""
        found = []
        for media in files:
            path = self._path("digest", media.stamp())
            if (kept := _read(path)) is None:
                with media.open() as file:
                    kept = Kept(name=printable(media.path.name), result=hashlib.file_digest(file, "sha256").hexdigest())
                write_stored(path, kept)
            found.append(kept.result)
        return found

    def _outcome(
        self, name: str, item: Item, key: Callable[[Item], Any], work: Callable[[Item], Any] | None
    ) -> Kept | None:
        """With no `work`, only what another rank has left."""
        try:
            path = self._path(self._name, self._settings, name, key(item))
        except InputError as error:
            return Kept(name=name, fault=printable(error))
        kept = _read(path)
        if work is None or (kept is not None and kept.fault is None):
            return kept
        path.unlink(missing_ok=True)
        try:
            kept = Kept(name=name, result=work(item))
        except InputError as error:
            kept = Kept(name=name, fault=printable(error))
        write_stored(path, kept)
        return Kept.model_validate_json(kept.model_dump_json())

    def _path(self, kind: str, *key: Any) -> Path:
        digest = hash_value(key)
        return self.folder / kind / digest[:2] / f"{digest[2:32]}.json"


def _read(path: Path) -> Kept | None:
    try:
        return read_stored(path, Kept)
    except InputError:  # absent or damaged: the work is done again
        return None
