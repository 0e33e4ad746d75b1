"""One interface to vision-language models. Imports no torch and no service's SDK."""

from mev_wan.vlm.model import Answer, Failure, Question, VisionLanguageModel
from mev_wan.vlm.runner import ask_all, count_unanswered
from mev_wan.vlm.specs import open_model

__all__ = ["Answer", "Failure", "Question", "VisionLanguageModel", "ask_all", "count_unanswered", "open_model"]
