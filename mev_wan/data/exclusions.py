"""Lists of videos to withdraw or restore."""

import re
from pathlib import Path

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
