"""MEV-Eval's JSON files, which the official tools and people write too."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mev_wan.errors import InputError, describe
from mev_wan.stored import Schema
from mev_wan.timeline.documents import load_json
from mev_wan.timeline.fields import as_mapping

MAX_BYTES = 256 << 20


def read_document(path: Path) -> Any:
    return load_json(path, MAX_BYTES)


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
