"""The latent cache: a manifest of samples, and one file for each clip's latents and for each text's embedding.

A file's name is a hash of all that decides its content, so a changed caption, video, encoder or size is never reused.
Neither a kill, a power cut nor a full disk leaves a file that passes for finished.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field

from mev_wan.data import Skipped
from mev_wan.errors import DivergenceError, InputError
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import hash_value
from mev_wan.files.stored import open_tensors, read_stored, save_tensors, write_stored
from mev_wan.models.sampling import Sampling

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST = "mev-cache.json"
TENSOR = "tensor"


class Sample(BaseModel):
    """One group of events."""

    take: str
    first_event: int
    speedup: float
    split: Literal["train", "validation"] = "train"
    shape: tuple[int, int, int]  # its bucket: frames, height and width in pixels
    latents: str
    pictures: str | None = None  # the latents of its `picture_frames`, each encoded alone; None in version 1
    prompts: dict[str, str] = Field(min_length=1)  # "short", "middle" and "long": those that the take has
    captions: list[str]
    spans: list[tuple[float, float]]  # seconds of the cached clip
    # For the baselines: all the events in one prompt, and that caption cut again at its temporal connectives.
    flat_prompt: str | None = None
    cut_captions: list[str] | None = None

    @property
    def keys(self) -> set[str]:
        optional = [*filter(None, [self.pictures, self.flat_prompt]), *(self.cut_captions or [])]
        return {self.latents, *self.prompts.values(), *self.captions, *optional}


class Manifest(BaseModel):
    format_version: Literal[1, 2] = 2
    model: str
    encoders: str  # the fingerprint of the VAE, text encoder and tokenizer
    settings: Sampling  # with the commonest bucket's size and length
    empty_prompt: str
    samples: list[Sample] = Field(min_length=1)
    skipped: list[Skipped]
    clipped: list[Skipped] = []  # events that are used, but end with their video


def picture_frames(frames: int) -> range:
    """A clip's frames that can serve as keyframes: every fifth, so they fall on each place in a latent frame."""
    return range(frames - 1, 0, -5)


def content_key(*parts: object) -> str:
    return hash_value(parts, sort_keys=False)[:32]


def tensor_path(cache: Path, key: str) -> Path:
    return cache / "tensors" / key[:2] / f"{key}.safetensors"


def read_manifest(cache: Path) -> Manifest:
    if not (cache / MANIFEST).is_file():
        raise InputError(f"{cache}: not a cache, since it has no {MANIFEST}; make one with `mev-wan prepare`")
    return read_stored(cache / MANIFEST, Manifest)


def is_finished(cache: Path, key: str) -> bool:
    """Its header must agree with its length: a copy of a cache may have been cut short."""
    try:
        with open_tensors(tensor_path(cache, key), "numpy"):
            return True
    except InputError:
        return False


def check_tensors(cache: Path, manifest: Manifest) -> None:
    for key in {manifest.empty_prompt}.union(*(sample.keys for sample in manifest.samples)):
        if not is_finished(cache, key):
            path = tensor_path(cache, key)
            raise InputError(f"{path}: missing or cut short; run `mev-wan prepare` again to restore it")


def read_tensor(cache: Path, key: str) -> "Tensor":
    with open_tensors(tensor_path(cache, key)) as file:
        return file.get_tensor(TENSOR)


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
