"""The bytes of one video: a whole file, or a member of a tar shard read where it lies."""

import io
import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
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


def visible_files(folder: Path, pattern: str = "*") -> list[Path]:
    """Sorted, at any depth."""
    return sorted(file for file in folder.rglob(pattern) if not file.is_dir() and not is_hidden(file, folder))


def videos_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    if not (videos := [file for file in visible_files(folder) if file.suffix.lower() in VIDEO_SUFFIXES]):
        raise InputError(f"{folder}: holds no video ({', '.join(sorted(VIDEO_SUFFIXES))})")
    return videos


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

    def byte_count(self) -> int:
        return self.path.stat().st_size if self.size is None else self.size

    @contextmanager
    def open(self) -> Iterator[Any]:
        """A new file object, so threads share nothing. Errors raised while it is open name this media.

        Except for a large member, its `read` is in C: in a Python one, PyAV swallows Ctrl-C and then reports
        damage. It has no name, so FFmpeg goes by content and not by suffix.
        """
        with located(self):
            try:
                with self.path.open("rb") as file:
                    size, available = self.byte_count(), self.path.stat().st_size - self.offset
                    if size > available:
                        raise InputError(f"truncated: the shard holds {available:,} of its {size:,} bytes")
                    if size == 0:
                        raise InputError("the file is empty")
                    if self.member is None:
                        yield io.FileIO(file.fileno(), closefd=False)
                    elif size <= MAX_COPIED:
                        file.seek(self.offset)
                        yield io.BytesIO(file.read(size))
                    else:
                        member = tarfile.TarInfo()
                        member.offset_data, member.size = self.offset, size
                        yield tarfile.TarFile(fileobj=file, ignore_zeros=True).extractfile(member)
            except OSError as error:
                raise InputError(f"cannot be read: {error.strerror}") from None


def index_shard(path: Path) -> tuple[dict[str, Media], str | None]:
    """A tar file's members by name, and why some may be missing. Those on either side of any damage stay readable."""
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
        return members, f"cannot be read: {error.strerror}"
    except (tarfile.TarError, ValueError) as error:
        return members, f"is a damaged tar file: {error}"
    return members, None if members else "is empty, damaged or not an uncompressed tar file"


def find_media(source: str | Path) -> Media:
    """`clip.mp4`, or `shard.tar::clip.mp4`."""
    stem, separator, member = str(source).partition(".tar::")
    if not separator:
        return Media(Path(source))
    members, fault = index_shard(Path(f"{stem}.tar"))
    if media := members.get(posixpath.normpath(member)):
        return media
    raise InputError(f"{source}: the shard {fault or 'has no such member'}")
