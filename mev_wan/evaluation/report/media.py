"""The videos that the page plays, kept inside its folder so that the folder can be moved or sent."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from mev_wan.errors import InputError
from mev_wan.evaluation.playback import is_h264_mp4, write_playable
from mev_wan.files.content import hash_file
from mev_wan.progress import track

MEDIA = "media"
_COPY = re.compile(r"[0-9a-f]{24}\.mp4")


class Source(NamedTuple):
    """One of the two is set."""

    url: str | None = None
    fault: str | None = None


def gather_videos(videos: Iterable[Path], out: Path) -> dict[Path, Source]:
    """One that is under `out` already stays where it is. Only what opens as a video is copied."""
    sources, out = {}, out.resolve()
    for video in track(list(dict.fromkeys(videos)), "Gathering videos", delay=2):
        try:
            sources[video] = Source(url=quote(bytes(_gather(video, out))))
        except InputError as error:
            sources[video] = Source(fault=str(error).replace(str(video), video.name))
    return sources


def drop_unused_copies(sources: Iterable[Source], out: Path) -> None:
    used = {source.url for source in sources}
    for file in (out / MEDIA).glob("*.mp4"):
        if _COPY.fullmatch(file.name) and f"{MEDIA}/{file.name}" not in used:
            file.unlink()


def _gather(video: Path, out: Path) -> Path:
    if not video.is_file():
        raise InputError(f"{video}: not found")
    if is_h264_mp4(video) and (real := video.resolve()).is_relative_to(out):
        return real.relative_to(out)
    copy = out / MEDIA / f"{hash_file(video)[:24]}.mp4"  # so an earlier page works until the new one replaces it
    if not copy.exists():
        write_playable(video, copy)
    return copy.relative_to(out)
