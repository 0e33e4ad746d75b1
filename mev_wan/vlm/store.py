"""Saved answers: one file each, named by a hash of its inputs."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mev_wan.data.video.picture import content_key
from mev_wan.errors import InputError
from mev_wan.files.content import hash_value
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.progress import track
from mev_wan.vlm.model import Answer, Failure, Outcome, Question, VisionLanguageModel, parse_answer


class SavedAnswer(BaseModel):
    format_version: Literal[1] = 1
    model: str
    model_version: str
    sampling: dict[str, Any]
    text: str


class AnswerStore:
    """The answers to `questions` that are saved in `folder`. Several processes may share it."""

    def __init__(self, folder: Path, model: VisionLanguageModel, questions: Sequence[Question]) -> None:
        self._folder, self._model, self._settings = Path(folder), model, model.settings()
        self._content_hash = cache(content_key)
        self._json_schema = cache(lambda schema: json.dumps(schema.model_json_schema()))  # the fields' order counts
        self.keys: list[str] = []  # of the questions, in order
        self.outcomes: dict[str, Outcome] = {}
        for question in track(questions, "Looking for saved answers", delay=2, leave=False):
            try:
                key = self._key(question)
            except InputError as error:
                self.outcomes[key := str(error)] = Failure("unreadable", str(error))
            else:
                if answer := self._load(key, question):
                    self.outcomes[key] = answer
            self.keys.append(key)
        self.pending = {key: one for key, one in zip(self.keys, questions, strict=True) if key not in self.outcomes}

    def _key(self, question: Question) -> str:
        """Raises `InputError` if the video cannot be read. A renamed or moved video keeps its key."""
        facts = {
            "video": self._content_hash(question.media),
            "stretch": [float(question.start), None if question.end is None else float(question.end)],
            "fps": float(question.fps),
            "prompt": question.prompt,
            "schema": self._json_schema(question.schema),
            "context": dict(question.context) if self._model.reads_context else None,
            "model": self._model.name,
            "settings": self._settings,
        }
        return hash_value(facts)

    def _load(self, key: str, question: Question) -> Answer | None:
        if not (path := self._folder / f"{key}.json").exists():
            return None
        try:
            saved = read_stored(path, SavedAnswer)
        except InputError as error:
            raise InputError(f"{error}. Delete the file to ask its question again") from None
        answer = parse_answer(question, saved.text, saved.model_version, saved.sampling)
        return answer if isinstance(answer, Answer) else None  # a validator may have grown stricter since

    def add(self, key: str, outcome: Outcome) -> None:
        """Only an answer is saved, and without its `value`, which is read from its text."""
        self.outcomes[key] = outcome
        if isinstance(outcome, Answer):
            write_stored(self._folder / f"{key}.json", SavedAnswer(model=self._model.name, **vars(outcome)))
