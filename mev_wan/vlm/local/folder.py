"""Finding a local model's files. Imports no torch."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from mev_wan.errors import InputError, first_line
from mev_wan.files.content import read_samples
from mev_wan.files.stored import read_stored

BUDGET_FILE = "frame_budget.json"
TEXT_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # configuration, tokenizer and chat template


class FrameBudget(BaseModel):
    """The most that a model sees of one stretch. A fine-tuned folder carries the budget that it was trained with."""

    format_version: Literal[1] = 1
    max_frames: PositiveInt = 8
    max_side: PositiveInt = 512


def read_budget(source: str) -> FrameBudget:
    path = Path(source).expanduser() / BUDGET_FILE
    return read_stored(path, FrameBudget) if path.is_file() else FrameBudget()


def check_source(source: str) -> None:
    """Refuse what can be neither a model's folder nor the name of a repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
            raise InputError(f"{source}: not a transformers model, with config.json and safetensors weights")
    elif path.exists() or source.count("/") != 1 or source[0] in "./~":
        raise InputError(f"{source}: no such folder, and not a repository's OWNER/NAME")


def fetch(source: str) -> Path:
    """The folder itself, or the repository's snapshot."""
    check_source(source)
    if (path := Path(source).expanduser()).is_dir():
        return path
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(source, allow_patterns=[*TEXT_FILES, "*.safetensors"], ignore_patterns="*/*")
    except Exception as error:  # the hub's errors and those of its HTTP library share no base
        raise InputError(f"{source}: no such folder, and it cannot be downloaded: {first_line(error)}") from None
    return Path(folder)


def folder_version(folder: Path) -> str:
    """A hash of the text files and of samples of the weights. Saved answers and checkpoints hold it, so it is fixed."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in (*TEXT_FILES, "*.safetensors") for path in folder.glob(pattern)):
        digest.update(f"{path.name}:{path.stat().st_size}:".encode())
        digest.update(read_samples(path, 4096, 4096) if path.suffix == ".safetensors" else path.read_bytes())
    return digest.hexdigest()[:12]
