"""Hashes of files and values, so that a result can record what it was made from.

A result stores `Sources`: a hash under a name that a user would know, such as "the adapter". Whoever reuses the result
hashes the same things again, and `first_change` names what differs. Stored files hold these hashes, so they are fixed.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mev_wan.files.atomic import write_text
from mev_wan.files.layers import expanded

Sources = dict[str, str]

_PIECE, _PIECES = 1 << 16, 256
_WORTH_KEEPING = 1 << 26  # bytes


def hash_stream(file: io.RawIOBase | io.BufferedIOBase) -> str:
    """The SHA-256, as `sha256sum` prints it."""
    return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hash_stream(file)


def hash_weights(path: Path) -> str:
    """`hash_file`, but a file is read again only if it has changed. A large one's hash is kept in the user's cache."""
    status = path.stat()
    return _hash_version(path.absolute(), status.st_size, status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _hash_version(path: Path, size: int, *version: int) -> str:
    if size < _WORTH_KEEPING:
        return hash_file(path)
    cache = os.environ.get("XDG_CACHE_HOME") or expanded("~/.cache")
    kept = Path(cache, "mev-wan", "hashes", hash_value([path, size, version]))
    with suppress(OSError):
        if re.fullmatch(b"[0-9a-f]{64}", stored := kept.read_bytes()):
            return stored.decode()
    digest = hash_file(path)
    with suppress(OSError):  # a read-only home costs only time
        write_text(kept, digest)
    return digest


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def hash_value(value: object, sort_keys: bool = True) -> str:
    """The SHA-256 of a value's JSON."""
    return hash_text(json.dumps(value, sort_keys=sort_keys, default=str))


def hash_model_files(root: Path, files: Iterable[Path]) -> str:
    """One hash for a model's files under `root`, in a fraction of a second at any size.

    Of a file over 16 MiB it reads 256 evenly spaced pieces, which training changes and copying does not.
    """
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(f"{path.relative_to(root).as_posix()}:{path.stat().st_size}".encode())
        digest.update(read_samples(path, _PIECE, _PIECES))
    return digest.hexdigest()


def read_samples(path: Path, length: int, count: int) -> bytes:
    """About `count` evenly spaced pieces of `length` bytes, or the whole file if it is no larger than that."""
    size, pieces = path.stat().st_size, []
    with path.open("rb") as file:
        for position in range(0, size, max(length, size // count)):
            file.seek(position)
            pieces.append(file.read(length))
    return b"".join(pieces)


def first_change(recorded: Mapping[str, object], current: Mapping[str, object]) -> str | None:
    """The name of the first source that is new, gone or different."""
    return next((name for name in {**current, **recorded} if recorded.get(name) != current.get(name)), None)
