"""Writing to a cache so that neither a kill, a power cut nor a full disk leaves a file that passes for finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from mev_wan.errors import DivergenceError, InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.stored import open_tensors, save_tensors, write_stored
from mev_wan.training.cache.manifest import TENSOR, tensor_path

if TYPE_CHECKING:
    from torch import Tensor


def is_finished(cache: Path, key: str) -> bool:
    """Its header must agree with its length: a copy of a cache may have been cut short."""
    try:
        with open_tensors(tensor_path(cache, key), "numpy"):
            return True
    except InputError:
        return False


def write_tensor(cache: Path, key: str, tensor: "Tensor") -> None:
    if not tensor.isfinite().all():
        raise DivergenceError("an encoder gave a value that is not finite, which was not cached")
    with _resumable(path := tensor_path(cache, key)), atomic_path(path, durable=True) as draft:
        save_tensors(draft, {TENSOR: tensor.cpu()})


def write_record(path: Path, content: BaseModel) -> None:
    with _resumable(path):
        write_stored(path, content)


@contextmanager
def _resumable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path}: cannot be written ({cause}); a new run keeps what is finished") from None
