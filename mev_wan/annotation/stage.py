"""What the stages share: reading their input, resuming, splitting work over ranks, and writing their output safely."""

import base64
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, Literal, NamedTuple, TypeVar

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
from mev_wan.runtime import Ranks

Item = TypeVar("Item")

logger = logging.getLogger(__name__)


def read_input(path: Path, time_unit: str | None = None) -> list[Take]:
    """A stage's input, with the events that have no caption yet. What is left out is logged."""
    skipped: list[Skipped] = []
    takes = read_annotations(path, skipped.append, time_unit=time_unit, uncaptioned=True)
    list_failures(skipped, len(takes))
    return takes


def read_earlier(out: Path) -> list[Take]:
    """The takes in the output of an earlier run, which this run is about to replace."""
    try:
        return read_input(out) if out.is_file() else []
    except InputError:  # it holds no takes; if someone else wrote it, `Outputs.write` refuses to replace it
        return []


def list_failures(failed: list[Skipped], done: int) -> None:
    """Log them all, or fail with the first if nothing else is left."""
    if failed and not done:
        raise InputError(f"nothing is usable. The first of {len(failed):,} faults: {failed[0]}")
    if failed:
        logger.warning("Left out %s:\n  %s", f"{len(failed):,}", "\n  ".join(map(str, failed)))


class Outputs:
    """The files of the stage whose main output is `out`. `folder`, beside it, remembers what was written.

    Stages of one `kind` may replace each other's files. caption, review and score share the default kind, since
    each carries people's corrections over.
    """

    def __init__(self, out: Path, kind: str = "labels") -> None:
        self.out, self._kind = out, kind
        self.folder = out.absolute().parent / f"{out.absolute().name}.work"

    def is_free(self, path: Path) -> bool:
        """Whether `path` may be written: it is absent, empty, or unchanged since this stage wrote it."""
        if not path.is_file():
            return not path.exists()
        return path.stat().st_size == 0 or self._receipt(path).exists()

    def check(self, *paths: Path) -> None:
        """Refuse outputs that could not be written. Call this before the slow work."""
        for path in paths:
            if path.is_dir():
                raise InputError(f"{path}: is a folder, but the output is a file")
            if not self.is_free(path):
                raise InputError(
                    f"{path}: was changed since this command wrote it, or is not its work, and is left as it is; "
                    "move it away or choose another output"
                )

    def write(self, path: Path, writer: Callable[[Path, Item], object], content: Item) -> None:
        """Call `writer(path, content)` atomically. Refuses to replace a file that someone else wrote or edited."""
        with atomic_path(path, durable=True) as draft:
            writer(draft, content)
            receipt = self._receipt(draft)  # first, so that a crash never leaves our file looking like a user's
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
            self.check(path)

    def _receipt(self, path: Path) -> Path:
        return self.folder / "written" / self._kind / hash_file(path)


class SavedResult(BaseModel):
    """One item's result in the work folder. A failure is saved only to tell other ranks; the next run tries again."""

    format_version: Literal[1] = 1
    name: str
    result: Any = None
    fault: str | None = None


class Results(NamedTuple):
    done: dict[str, Any]  # by name, in the items' order, as JSON gives them back
    failed: list[Skipped]

    @classmethod
    def of(cls, saved: Sequence[SavedResult]) -> "Results":
        failed = [Skipped(one.name, one.fault) for one in saved if one.fault is not None]
        return cls({one.name: one.result for one in saved if one.fault is None}, failed)


class Stage(Outputs):
    """`settings` holds everything besides the item that a result depends on, as JSON values."""

    def __init__(self, out: Path, name: str, settings: Mapping[str, Any] | None = None, kind: str = "labels") -> None:
        super().__init__(out, kind)
        self._name, self._settings, self.answers = name, settings, self.folder / "answers"
        self.stopping = Event()  # Ctrl-C reaches only the main thread, so long work in others must watch this

    def run(
        self, items: Mapping[str, Item], work: Callable[[Item], Any], key: Callable[[Item], Any], threads: int = 1
    ) -> Results | None:
        """`work` on this rank's items, except those whose name and `key` have a result already.

        An InputError fails only its own item, so load models beforehand. Ranks share only the folder, and none waits:
        the last to finish gets all results, and the others get None.
        """
        return self.gather(items, self.run_alone(share(items), work, key, threads), key)

    def gather(self, items: Mapping[str, Item], own: Results, key: Callable[[Item], Any]) -> Results | None:
        """Like `run`, given the results for this rank's `share`."""
        found = {name: SavedResult(name=name, result=result) for name, result in own.done.items()}
        found |= {name: SavedResult(name=name, fault=printable(fault)) for name, fault in own.failed}
        for name in found if len(found) < len(items) else ():
            with suppress(InputError):  # the other ranks meet the same fault in `key`
                write_stored(self._path(self._name, self._settings, name, key(items[name])), found[name])
        every = []
        for name, item in items.items():
            if (saved := found.get(name) or self._outcome(name, item, key, None)) is None:
                logger.info("This rank's share is done. The last rank to finish writes the output.")
                return None
            every.append(saved)
        return Results.of(every)

    def run_alone(
        self, items: Mapping[str, Item], work: Callable[[Item], Any], key: Callable[[Item], Any], threads: int = 1
    ) -> Results:
        """Like `run`, but on all of `items`, without looking at other ranks."""
        pool = ThreadPoolExecutor(threads)
        try:
            each = (pool.map if threads > 1 else map)(lambda name: self._outcome(name, items[name], key, work), items)
            return Results.of(list(filter(None, track(each, self._name.capitalize(), total=len(items)))))
        finally:
            self.stopping.set()
            pool.shutdown(cancel_futures=True)
            self.stopping.clear()

    def file_key(self, *files: Media) -> list[str]:
        """Each file's `content_key`. A file is read again only once its size or dates have changed."""
        found = []
        for media in files:
            path = self._path("content", media.stamp())
            if (saved := _read(path)) is None:
                write_stored(path, saved := SavedResult(name=printable(media.path.name), result=content_key(media)))
            found.append(saved.result)
        return found

    def _outcome(
        self, name: str, item: Item, key: Callable[[Item], Any], work: Callable[[Item], Any] | None
    ) -> SavedResult | None:
        """The saved result, or else that of `work`. With no `work`, None if no rank has saved one yet."""
        try:
            path = self._path(self._name, self._settings, name, key(item))
        except InputError as error:
            return SavedResult(name=name, fault=printable(error))
        saved = _read(path)
        if work is None or (saved is not None and saved.fault is None):
            return saved
        path.unlink(missing_ok=True)
        try:
            saved = SavedResult(name=name, result=work(item))
        except InputError as error:
            saved = SavedResult(name=name, fault=printable(error))
        write_stored(path, saved)
        return SavedResult.model_validate_json(saved.model_dump_json())

    def _path(self, kind: str, *key: Any) -> Path:
        digest = hash_value(key)
        return self.folder / kind / digest[:2] / f"{digest[2:32]}.json"


def _read(path: Path) -> SavedResult | None:
    try:
        return read_stored(path, SavedResult)
    except InputError:  # absent or damaged: the work is done again
        return None


def share(items: Mapping[str, Item]) -> dict[str, Item]:
    """The items that this rank works on."""
    return dict(Ranks.from_environment().share(list(items.items())))


def pack(vectors: ArrayLike) -> list[str]:
    """Each row in half precision, which moves a cosine by under 0.001."""
    return [base64.b64encode(row.tobytes()).decode() for row in np.asarray(vectors, "<f2")]


def unpack(rows: list[str]) -> NDArray[np.float16]:
    return np.array([np.frombuffer(base64.b64decode(row), "<f2") for row in rows], np.float16)
