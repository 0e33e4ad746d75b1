"""Saved answers: one file each, named by a hash of all that decides it."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mev_wan.data.video.picture import content_key
from mev_wan.errors import InputError
from mev_wan.files.content import hash_value
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.vlm.model import Answer, Question, VisionLanguageModel, parse_answer


class SavedAnswer(BaseModel):
    format_version: Literal[1] = 1
    model: str
    model_version: str
    sampling: dict[str, Any]
    text: str


class AnswerStore:
    """Several processes may share `folder`."""

    def __init__(self, folder: Path, model: VisionLanguageModel) -> None:
        self._folder, self._model, self._settings = Path(folder), model, model.settings()
        self._content_hash = cache(content_key)
        self._json_schema = cache(lambda schema: json.dumps(schema.model_json_schema()))  # the fields' order counts

    def key(self, question: Question) -> str:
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

    def load(self, key: str, question: Question) -> Answer | None:
        path = self._path(key)
        if not path.exists():
            return None
        try:
            saved = read_stored(path, SavedAnswer)
        except InputError as error:
            raise InputError(f"{error}. Delete the file to ask its question again") from None
        answer = parse_answer(question, saved.text, saved.model_version, saved.sampling)
        return answer if isinstance(answer, Answer) else None  # a validator may have grown stricter since

    def save(self, key: str, answer: Answer) -> None:
        saved = SavedAnswer(
            model=self._model.name, model_version=answer.model_version, sampling=dict(answer.sampling), text=answer.text
        )
        write_stored(self._path(key), saved)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.json"
