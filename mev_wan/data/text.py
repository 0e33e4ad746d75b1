"""Opening the text files of a dataset, within a limit of size."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mev_wan.errors import InputError
from mev_wan.timeline.documents import refuse_other_files

MAX_BYTES = 1 << 30


@contextmanager
def open_text(path: Path, max_bytes: int = MAX_BYTES, newline: str | None = "") -> Iterator[TextIO]:
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes >> 20:,} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
            raise InputError(f"the file is larger than the limit of {limit}")
        with path.open("rb") as data, io.TextIOWrapper(data, "utf-8-sig", newline=newline) as file:
            refuse_other_files(data.peek(8), "give annotations as JSON, or save a sheet as CSV (UTF-8)")
            yield file
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save the file as UTF-8") from None
