"""Constrained greedy decoding: at each step, only tokens that keep the answer inside its schema."""

import re
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel
from torch import Tensor

from mev_wan.errors import InputError
from mev_wan.vlm.schemas import bounded_schema

_ENDLESS_NUMBER = re.compile(rb"\d{9}")  # JSON schema can bound a number's value, but not its digits


class Draft:
    """The tokens of an answer so far, and the grammar that constrains the next one."""

    def __init__(self, schema: type[BaseModel], vocabulary: LLTokenizer) -> None:
        grammar = LLMatcher.grammar_from_json_schema(
            bounded_schema(schema),
            overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True},
        )
        self._matcher, self._vocabulary = LLMatcher(vocabulary, grammar, log_level=0), vocabulary
        self.tokens: list[int] = []
        if self._matcher.is_error():
            raise InputError(f"the schema {schema.__name__} cannot guide decoding: {self._matcher.get_error()}")

    @property
    def text(self) -> str:
        return self._vocabulary.decode_str(self.tokens)

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def extend(self, logits: Tensor) -> list[int]:
        """Append the likeliest allowed token, then the tokens that the schema forces, such as the next key."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8).nonzero()[:, 0]
        allowed = allowed[allowed < len(logits)]
        scores, spell = logits.cpu()[allowed], self._vocabulary.decode_bytes
        token = int(allowed[scores.argmax()])
        if _ENDLESS_NUMBER.fullmatch(spell(self.tokens[-9:])[-9:]):
            ranked = allowed[scores.argsort(descending=True)].tolist()
            token = next((other for other in ranked if not spell([other])[:1].isdigit()), token)
        self._matcher.consume_token(token)
        self._matcher.consume_tokens(forced := self._matcher.compute_ff_tokens())
        written = [] if token == self._vocabulary.eos_token else [token, *forced]
        self.tokens += written
        return written


@torch.inference_mode()
def write(network: Any, inputs: dict[str, Tensor], draft: Draft, max_tokens: int) -> None:
    """Unlike `generate`, this runs the forced tokens, which are most of a JSON answer, in one forward pass."""
    step: dict[str, Any] = {name: tensor.to(network.device) for name, tensor in inputs.items()}
    while not draft.finished and len(draft.tokens) < max_tokens:
        output = network(**step, use_cache=True, logits_to_keep=1)
        tokens = torch.tensor([draft.extend(output.logits[0, -1])], device=network.device)
        step = {"input_ids": tokens, "cache": output.cache}
