"""Constrained decoding: at each step, only tokens that keep the answer inside its schema."""

import re
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel

from mev_wan.errors import InputError
from mev_wan.vlm.schemas import bounded_schema

_ENDLESS_NUMBER = re.compile(rb"\d{9}\Z")  # JSON schema can bound a number's value, but not its digits


class SchemaConstraint:
    """A logits processor for one greedy answer. `text` is the answer so far."""

    def __init__(self, schema: type[BaseModel], vocabulary: LLTokenizer) -> None:
        grammar = LLMatcher.grammar_from_json_schema(
            bounded_schema(schema),
            overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True},
        )
        self._matcher, self._vocabulary = LLMatcher(vocabulary, grammar, log_level=0), vocabulary
        self._written = b""
        if self._matcher.is_error():
            raise InputError(f"the schema {schema.__name__} cannot guide decoding: {self._matcher.get_error()}")

    @property
    def text(self) -> str:
        return self._written.decode(errors="replace")

    @property
    def finished(self) -> bool:
        return self._matcher.is_accepting()

    def __call__(self, _: Any, scores: torch.Tensor) -> torch.Tensor:
        """Chooses the token, and leaves `generate` no other."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8).nonzero()[:, 0]
        allowed = allowed[allowed < scores.shape[1]]
        candidates = scores[0].cpu()[allowed]
        token = int(allowed[candidates.argmax()])
        if _ENDLESS_NUMBER.search(self._written):
            ranked = allowed[candidates.argsort(descending=True)].tolist()
            token = next((other for other in ranked if not self._bytes(other)[:1].isdigit()), token)
        if token != self._vocabulary.eos_token:
            self._matcher.consume_token(token)
            self._written += self._bytes(token)
        chosen = torch.full_like(scores, -torch.inf)
        chosen[0, token] = 0
        return chosen

    def _bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])
