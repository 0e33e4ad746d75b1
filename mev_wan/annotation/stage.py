"""What the stages share: reading their input, resuming, splitting work over ranks, and writing their output safely."""

import base64
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from mev_wan.data import Skipped, Take, read_annotations
from mev_wan.data.video.media import Media
from mev_wan.data.video.picture import content_key
from mev_wan.errors import InputError, printable
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import hash_file, hash_value
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track


def read_input(path: Path, time_unit: str | None = None) -> list[Take]:
    """A stage's input, with the events that have no caption yet. What is left out is listed on standard error."""
    skipped: list[Skipped] = []
    takes = read_annotations(path, skipped.append, time_unit=time_unit, uncaptioned=True)
    list_failures(skipped, len(takes))
    return takes


def read_earlier(out: Path) -> list[Take]:
    """What a stage is about to replace."""
    try:
        return read_input(out) if out.is_file() else []
    except InputError:  # it holds no takes. A file that is not as a stage left it is refused when writing.
        return []


def list_failures(failed: list[Skipped], done: int) -> None:
    """Print them all on standard error, or fail with the first if nothing else is left."""
    if failed and not done:
        raise InputError(f"nothing is usable. The first of {len(failed):,} faults: {failed[0]}")
    if failed:
        print(f"Left out {len(failed):,}:", *failed, sep="\n  ", file=sys.stderr)


class Outputs:
    """The files of the stage whose main output is `out`. `folder`, beside it, remembers what was written.

    Stages of one `kind` may replace each other's files. Those that label share the default, as they keep reviews.
    """

    def __init__(self, out: Path, kind: str = "labels") -> None:
        self._kind = kind
        self.folder = out.absolute().with_name(f"{out.absolute().name}.work")

    def is_free(self, path: Path) -> bool:
        """Whether `path` is absent, empty, or still as this stage wrote it."""
        if not path.is_file():
            return not path.exists()
        return path.stat().st_size == 0 or self._receipt(path).exists()

    def check(self, *paths: Path) -> None:
        """Call this before the slow work."""
        for path in paths:
            if path.is_dir():
                raise InputError(f"{path}: is a folder, but the output is a file")
            if not self.is_free(path):
                raise InputError(
                    f"{path}: was changed since this command wrote it, or is not its work, and is left as it is; "
                    "move it away or choose another output"
                )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """`atomic_path`, which refuses a file that is not free."""
        with atomic_path(path, durable=True) as draft:
            yield draft
            receipt = self._receipt(draft)  # before the file, so that a crash between the two cannot disown it
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
            self.check(path)

    def _receipt(self, path: Path) -> Path:
        return self.folder / "written" / self._kind / hash_file(path)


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

    def content_keys(self, files: Iterable[Media]) -> list[str]:
        """Each file's `content_key`. A file is read again only once its size or dates have changed."""
        found = []
        for media in files:
            path = self._path("content", media.stamp())
            if (kept := _read(path)) is None:
                write_stored(path, kept := Kept(name=printable(media.path.name), result=content_key(media)))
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


if TYPE_CHECKING:
    from mev_wan.runtime import Ranks


def share(items: Mapping[str, Item]) -> dict[str, Item]:
    return dict(ranks.share(list(items.items())) if (ranks := _ranks()) else items.items())


def own_device(name: str | None) -> str | None:
    return ranks.device(name) if (ranks := _ranks()) else name


def _ranks() -> "Ranks | None":
    if os.environ.keys().isdisjoint(("RANK", "SLURM_PROCID")):
        return None  # without importing torch
    from mev_wan.runtime import Ranks

    return Ranks.from_environment()


def pack(vectors: ArrayLike) -> list[str]:
    """Each row in half precision, which moves a cosine by under 0.001."""
    return [base64.b64encode(row.tobytes()).decode() for row in np.asarray(vectors, "<f2")]


def unpack(rows: list[str]) -> NDArray[np.float16]:
    return np.array([np.frombuffer(base64.b64decode(row), "<f2") for row in rows], np.float16)
