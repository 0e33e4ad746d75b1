"""The bytes of one video: a whole file, or a member of a tar shard read where it lies."""

import io
import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast
from unicodedata import normalize

from mev_wan.errors import InputError, located
from mev_wan.files.content import hash_stream

COMMON_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm"}
VIDEO_SUFFIXES = COMMON_SUFFIXES | {".3gp", ".flv", ".m2ts", ".mts", ".mxf", ".ogv", ".wmv"}
MAX_COPIED = 64 << 20  # bytes of a tar member
READER_VERSION = 2  # caches remember `corrections` by a file's stamp, so raise this when any file's would change


def fold_name(name: str) -> str:
    """One spelling for names that macOS and Windows treat as equal: any letter case, and accents stored either way."""
    return normalize("NFC", name).casefold()


def is_hidden(path: Path, root: Path) -> bool:
    """Such as a killed writer's scratch folder, or the `._clip.mp4` that macOS leaves in an archive."""
    return any(part.startswith(".") for part in path.relative_to(root).parts)


@dataclass(frozen=True, slots=True)
class Media:
    path: Path
    member: str | None = None
    offset: int = 0
    size: int | None = None

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}::{self.member}"

    def stamp(self) -> tuple[object, ...]:
        """Changes whenever the bytes or their `corrections` do, and costs no reading."""
        try:
            status = self.path.stat()
        except OSError as error:
            raise InputError(f"{self}: cannot be read: {error.strerror}") from None
        return str(self), status.st_size, status.st_mtime_ns, status.st_ctime_ns, READER_VERSION

    def sha256(self) -> str:
        """The same for a loose file and for its copy in a shard."""
        with self.open() as file:
            return hash_stream(file)

    @contextmanager
    def open(self) -> Iterator["ByteRange"]:
        """A handle of its own, so threads share nothing. Errors raised while it is open name this media."""
        with located(self):
            try:
                with self.path.open("rb") as file:
                    available = self.path.stat().st_size - self.offset
                    size = available if self.size is None else self.size
                    if size > available:
                        raise InputError(f"truncated: the shard holds {available:,} of its {size:,} bytes")
                    if size == 0:
                        raise InputError("the file is empty")
                    yield ByteRange(file, self.offset, size)
            except OSError as error:
                raise InputError(f"cannot be read: {error.strerror}") from None


class ByteRange(io.RawIOBase):
    """`size` bytes of `file` from `offset` on, as a file of their own."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self.size, self._position = file, offset, size, 0

    def native(self) -> BinaryIO:
        """These bytes as a file implemented in C. In a Python `read`, PyAV swallows Ctrl-C and then reports damage."""
        if self._offset == 0:
            return io.FileIO(self._file.fileno(), closefd=False)  # no name, so FFmpeg goes by content, not suffix
        self._file.seek(self._offset)
        return io.BytesIO(self._file.read(self.size)) if self.size <= MAX_COPIED else cast(BinaryIO, self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1  # FFmpeg probes with such seeks, and expects C's answer
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        self._file.seek(self._offset + self._position)
        data = self._file.read(min(len(buffer), self.size - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass(frozen=True, slots=True)
class Shard:
    """A tar file's members by name. `fault` says why the list may be incomplete."""

    members: dict[str, Media]
    fault: str | None


def index_shard(path: Path) -> Shard:
    """Never raises: the members on either side of any damage stay readable."""
    members: dict[str, Media] = {}
    try:
        with tarfile.open(path, "r:", ignore_zeros=True) as shard:  # ignore_zeros also steps over a broken header
            for info in shard:
                name = posixpath.normpath(info.name)
                if info.isfile():
                    members[name] = Media(path, name, info.offset_data, info.size)
                elif info.islnk() and (target := members.get(posixpath.normpath(info.linkname))):
                    members[name] = Media(path, name, target.offset, target.size)
    except OSError as error:
        return Shard(members, f"cannot be read: {error.strerror}")
    except (tarfile.TarError, ValueError) as error:
        return Shard(members, f"is a damaged tar file: {error}")
    return Shard(members, None if members else "is empty, damaged or not an uncompressed tar file")


def find_media(source: str | Path) -> Media:
    """`clip.mp4`, or `shard.tar::clip.mp4`."""
    stem, separator, member = str(source).partition(".tar::")
    if not separator:
        return Media(Path(source))
    shard = index_shard(Path(f"{stem}.tar"))
    if media := shard.members.get(posixpath.normpath(member)):
        return media
    raise InputError(f"{source}: the shard {shard.fault or 'has no such member'}")
