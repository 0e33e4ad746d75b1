"""Finding, reading and writing MEV-Eval's JSON files. The official tools and people write them too."""

import json
import os
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError, Schema, checked, printable
from mev_wan.files.documents import parse_json, read_bytes
from mev_wan.timeline.fields import as_mapping

MAX_BYTES = 256 << 20
MAX_MARKS = 4_000_000  # tiny values take twenty times their size in memory


def read_document(path: Path) -> Any:
    data = read_bytes(path, MAX_BYTES)
    if len(data) > MAX_MARKS and sum(map(data.count, b",[{")) > MAX_MARKS:
        raise InputError(f"the file has more than the limit of {MAX_MARKS:,} commas and opening brackets")
    return parse_json(data)


def validated(schema: type[Schema], value: object) -> Schema:
    """`value` as a `schema`. A key whose value is null counts as absent."""
    required = [name for name, field in schema.model_fields.items() if field.is_required()]
    fields = {key: item for key, item in as_mapping(value, ", ".join(required)).items() if item is not None}
    if fields.get("format_version", 1) != 1:
        raise InputError(f"this mev-wan cannot read format {str(fields['format_version'])[:20]}; upgrade it")
    return checked(schema, fields)


def document_text(content: object) -> str:
    """Indented as the official tools do it."""
    return json.dumps(content, ensure_ascii=False, indent=2) + "\n"


def relative_name(video: Path, folder: Path) -> str:
    """How a file in `folder` refers to a video, so that the two can be moved together."""
    try:
        return printable(Path(os.path.relpath(video.parent.resolve() / video.name, folder.resolve())).as_posix())
    except ValueError:  # on another of Windows' drives
        return printable(video.absolute())
