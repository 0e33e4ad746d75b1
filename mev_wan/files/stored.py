"""The versioned JSON files and tensor files that the library keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from mev_wan.errors import InputError, Schema, describe, located
from mev_wan.files.atomic import write_text
from mev_wan.files.documents import MAX_BYTES, open_checked


def read_stored(path: Path, schema: type[Schema]) -> Schema:
    with located(path), open_checked(path, MAX_BYTES, "this should be a JSON file that mev-wan wrote") as file:
        text = file.read().decode("utf-8-sig")
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        for fault in error.errors():
            if fault["loc"] == ("format_version",) and type(fault["input"]) is int:
                raise InputError(f"{path}: this mev-wan cannot read format {fault['input']!r}; upgrade it") from None
        raise InputError(f"{path}: {describe(error)}") from None


def write_stored(path: Path, content: BaseModel) -> None:
    write_text(path, content.model_dump_json(indent=1) + "\n")


@contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    """A safetensors file. Opening reads only the header, and checks it against the file's length."""
    try:
        with safe_open(path, framework) as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except SafetensorError as error:
        raise InputError(f"{path}: truncated or damaged ({error})") from None


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    """Write in place, so do it under `atomic_path`. A full disk is an `OSError`, as with any other file."""
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path.name} cannot be written: {error}") from None
    path.chmod(mode)
