"""MEV-Eval's JSON files, which the official tools and people write too."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mev_wan.errors import InputError, describe
from mev_wan.files.documents import parse_json, read_bytes
from mev_wan.files.stored import Schema
from mev_wan.timeline.fields import as_mapping

MAX_BYTES = 256 << 20
MAX_MARKS = 4_000_000  # tiny values take twenty times their size in memory


def read_document(path: Path) -> Any:
    data = read_bytes(path, MAX_BYTES)
    if len(data) > MAX_MARKS and sum(map(data.count, b",[{")) > MAX_MARKS:
        raise InputError(f"the file has more than the limit of {MAX_MARKS:,} commas and opening brackets")
    return parse_json(data)


def validated(schema: type[Schema], value: object) -> Schema:
    """A null counts as absent."""
    required = [name for name, field in schema.model_fields.items() if field.is_required()]
    fields = {key: item for key, item in as_mapping(value, ", ".join(required)).items() if item is not None}
    if fields.get("format_version", 1) != 1:
        raise InputError(f"this mev-wan cannot read format {str(fields['format_version'])[:20]}; upgrade it")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def hidden(file: Path, root: Path) -> bool:
    """A killed writer's scratch, or what macOS leaves in an archive."""
    return any(part.startswith(".") for part in file.relative_to(root).parts)


def printable(text: object) -> str:
    """A file's name need not be UTF-8, and JSON can spell half a surrogate pair. Our files can hold neither."""
    return str(text).encode(errors="replace").decode()
