"""A transformers model that answers in this process."""

from functools import cached_property
from pathlib import Path
from typing import Any

from mev_wan.errors import InputError
from mev_wan.extras import require
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.local.folder import check_source, fetch, folder_version, read_budget
from mev_wan.vlm.model import Answer, Failure, Outcome, Question, VisionLanguageModel, parse_answer

MAX_ANSWER_TOKENS = 16_384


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
        return folder_version(folder) if (folder := Path(self._source).expanduser()).is_dir() else None

    @cached_property
    def _loaded(self) -> tuple[Any, Any, Any, str]:
        self.check()
        from llguidance.hf import from_tokenizer

        from mev_wan.runtime import pick_device
        from mev_wan.vlm.local.chat import fastest_dtype, load

        device, folder = pick_device(self._device), fetch(self._source)
        network, chat = load(folder, self._max_side, fastest_dtype(device))
        version = f"{self._source}@{self._folder_hash or folder.name}"  # a snapshot's folder is named by its commit
        return network.to(device), chat, from_tokenizer(chat.tokenizer), version
