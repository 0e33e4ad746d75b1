"""What every vision-language model offers."""

from abc import ABC, abstractmethod
from typing import Any

from mev_wan.vlm.questions import Answer, Failure, Question


class VisionLanguageModel(ABC):
    """Making one costs nothing: no key is read and no weights are loaded until they are needed."""

    name: str
    concurrent = True  # whether several threads may call `ask` at once
    reads_context = True  # whether `Question.context` can change an answer

    def settings(self) -> dict[str, Any]:
        """All that decides an answer besides `name` and the question. Saved answers count only while it stays."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if a key, a library or a folder is missing. Quick, and calls no service."""

    @abstractmethod
    def ask(self, question: Question) -> Answer | Failure:
        """One attempt. A fault that every question would meet, such as a bad key, raises `InputError`."""
