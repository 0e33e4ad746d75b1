"""The versioned JSON files and tensor files that the library keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from mev_wan.errors import InputError, Schema, describe
from mev_wan.files.atomic import write_text

MAX_BYTES = 1 << 30


def read_stored(path: Path, schema: type[Schema]) -> Schema:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: the file is larger than the limit of {MAX_BYTES >> 20:,} MiB")
        return schema.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8") from None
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
