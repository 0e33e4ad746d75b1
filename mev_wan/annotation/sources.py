"""The videos in a folder of raw footage."""

import sys
from pathlib import Path

from mev_wan.annotation.inputs import printable
from mev_wan.data import Skipped
from mev_wan.data.catalog import VIDEO_SUFFIXES
from mev_wan.data.decoding import video_seconds
from mev_wan.data.media import Media
from mev_wan.errors import InputError

SUFFIXES = VIDEO_SUFFIXES | {".3gp", ".flv", ".m2ts", ".mts", ".mxf", ".ogv", ".wmv"}


def videos_folder(footage: Path) -> Path:
    """Where `Footage(footage)` looks."""
    return footage / "videos" if (footage / "videos").is_dir() else footage


def find_videos(footage: Path) -> tuple[dict[str, Media], list[Skipped]]:
    """By the id under which `Footage(footage)` finds each again, and those whose name cannot be an id."""
    if not footage.is_dir():
        raise InputError(f"{footage}: not a folder")
    folder = videos_folder(footage)
    files = [path for path in folder.rglob("*") if not path.is_dir() and not _is_alias(path, folder)]
    names = {path.relative_to(folder).as_posix(): path for path in sorted(files)}
    visible = {name: path for name, path in names.items() if "/." not in f"/{name}"}
    videos = {name: Media(path.absolute()) for name, path in visible.items() if path.suffix.lower() in SUFFIXES}
    if not videos:
        raise InputError(f"{folder}: holds no video ({', '.join(sorted(SUFFIXES))})")
    if folder != footage:
        print(f"Only {folder} is searched, as later stages will look there", file=sys.stderr)
    if others := sorted({path.suffix.lower() or "no suffix" for name, path in visible.items() if name not in videos}):
        print(f"Not taken for video: {printable(', '.join(others))}", file=sys.stderr)
    odd = [name for name in videos if printable(name).strip() != name]
    for name in odd:
        del videos[name]
    return videos, [Skipped(printable(name), "its name is not UTF-8 or starts with a space; rename it") for name in odd]


def media_seconds(media: Media) -> float:
    return max(round(video_seconds(media), 3), 1e-3)


def _is_alias(path: Path, folder: Path) -> bool:
    """A link to a video that is listed anyway, such as those beside LosslessCut's projects."""
    if not path.is_symlink() or not path.exists():
        return False
    target, root = path.resolve(), folder.resolve()
    return (
        target.name == path.name
        and target.is_relative_to(root)
        and "/." not in f"/{target.relative_to(root).as_posix()}"
    )
