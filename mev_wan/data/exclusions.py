"""Lists of videos to withdraw or restore, and the ids that their entries mean."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from mev_wan.data.video.media import VIDEO_SUFFIXES, fold_name
from mev_wan.errors import located
from mev_wan.files.documents import open_text

MAX_BYTES = 64 << 20

_COMMENT = re.compile(r"(?:^|\s)#.*")  # so that `take#2` can be an id
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})(?: [ *].+)?", re.IGNORECASE)  # or a line of `sha256sum`


def read_exclusions(path: str | Path) -> set[str]:
    """Video ids or content hashes, one a line. `#` at a line's start or after a space begins a comment."""
    with located(path), open_text(Path(path), MAX_BYTES) as file:
        return {plain_hash(entry) for line in file if (entry := _COMMENT.sub("", line).strip())}


def plain_hash(entry: str) -> str:
    """A SHA-256 as hashlib spells it. Anything else is left alone."""
    return match[1].lower() if (match := _SHA256.fullmatch(entry)) else entry


class IdFinder:
    """Finds ids as people write them: in any letter case, with or without the video's suffix and folders."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._by_stem = defaultdict(list)
        for id in ids:
            folders, stem, suffix = _parts(id)
            self._by_stem[stem].append((id, folders, suffix))

    def find(self, entry: str) -> list[str]:
        """The ids whose folders and suffix do not contradict `entry`. Of those, only the closest matches."""
        folders, stem, suffix = _parts(entry)
        scores = {
            id: (min(len(folders), len(own_folders)), suffix == own_suffix)
            for id, own_folders, own_suffix in self._by_stem.get(stem, ())
            if all(map(str.__eq__, folders, own_folders)) and (suffix == own_suffix or not (suffix and own_suffix))
        }
        best = max(scores.values(), default=None)
        return sorted(id for id, score in scores.items() if score == best)


def _parts(name: str) -> tuple[list[str], str, str]:
    """The folders from the innermost out, the stem, and the video suffix."""
    plain = fold_name(name.strip("\"',; \t").replace("\\", "/"))
    *folders, filename = posixpath.normpath(plain).split("/")
    stem, suffix = posixpath.splitext(filename)
    return (folders[::-1], stem, suffix) if suffix in VIDEO_SUFFIXES else (folders[::-1], filename, "")
