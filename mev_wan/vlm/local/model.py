"""A transformers model that answers in this process, and finding its files. Imports no torch until it is asked."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from mev_wan.errors import InputError, first_line
from mev_wan.extras import require
from mev_wan.files.content import read_samples
from mev_wan.files.layers import expanded
from mev_wan.files.stored import read_stored
from mev_wan.runtime import pick_device
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.model import Answer, Failure, Outcome, Question, VisionLanguageModel, parse_answer

BUDGET_FILE = "frame_budget.json"
TEXT_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # configuration, tokenizer and chat template
MAX_ANSWER_TOKENS = 16_384


class FrameBudget(BaseModel):
    """The most that a model sees of one stretch. A fine-tuned folder carries the budget that it was trained with."""

    format_version: Literal[1] = 1
    max_frames: PositiveInt = 8
    max_side: PositiveInt = 512


def read_budget(source: str) -> FrameBudget:
    path = expanded(source) / BUDGET_FILE
    return read_stored(path, FrameBudget) if path.is_file() else FrameBudget()


def check_source(source: str) -> None:
    """Refuse what can be neither a model's folder nor the name of a repository."""
    path = expanded(source)
    if path.is_dir():
        if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
            raise InputError(f"{source}: not a transformers model, with config.json and safetensors weights")
    elif path.exists() or source.count("/") != 1 or source[0] in "./~":
        raise InputError(f"{source}: no such folder, and not a repository's OWNER/NAME")


def fetch(source: str) -> Path:
    """The folder itself, or the repository's snapshot."""
    check_source(source)
    if (path := expanded(source)).is_dir():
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


class LocalModel(VisionLanguageModel):
    concurrent = reads_context = False

    def __init__(self, source: str, device: str | None = None, max_frames: int | None = None) -> None:
        check_source(source)
        self.name, self._source, self._device = f"local:{source}", source, device
        budget = read_budget(source)
        self._max_frames, self._max_side = max_frames or budget.max_frames, budget.max_side

    def settings(self) -> dict[str, Any]:
        return {"max_frames": self._max_frames, "max_side": self._max_side, "files": self._folder_hash}

    def check(self) -> None:
        require("llguidance", "vlm")
        require("num2words", "vlm")  # SmolVLM's processor refuses to start without it

    def ask(self, question: Question) -> Outcome:
        network, chat, vocabulary, version = self._loaded
        from mev_wan.vlm.local.grammar import Draft, write

        try:
            frames = Frames.of(question, self._max_frames)
            inputs = chat.inputs(frames, question.prompt)
        except InputError as error:
            return Failure("unreadable", str(error))
        used, context = inputs["input_ids"].shape[1], network.config.get_text_config().max_position_embeddings
        if used >= context:
            return Failure("truncated", f"the question takes {used:,} of {context:,} tokens; lower `max_frames`")
        draft, room = Draft(question.schema, vocabulary), min(MAX_ANSWER_TOKENS, context - used)
        write(network, inputs, draft, room)
        if not draft.finished:
            return Failure("truncated", f"the answer did not end within {room:,} tokens")
        sampling = frames.sampling() | {"max_side": self._max_side, "dtype": str(network.dtype).removeprefix("torch.")}
        outcome = parse_answer(question, draft.text, version, sampling)
        # Not transient: a retry of greedy decoding gives the same answer.
        return outcome if isinstance(outcome, Answer) else Failure(outcome.reason, outcome.detail)

    @cached_property
    def _folder_hash(self) -> str | None:
        return folder_version(folder) if (folder := expanded(self._source)).is_dir() else None

    @cached_property
    def _loaded(self) -> tuple[Any, Any, Any, str]:
        self.check()
        from llguidance.hf import from_tokenizer

        from mev_wan.vlm.local.chat import fastest_dtype, load

        device, folder = pick_device(self._device), fetch(self._source)
        network, chat = load(folder, self._max_side, fastest_dtype(device))
        version = f"{self._source}@{self._folder_hash or folder.name}"  # a snapshot's folder is named by its commit
        return network.to(device), chat, from_tokenizer(chat.tokenizer), version
