"""Events as tensors. These are tuples, so they pass through checkpointing, compile, export and offload hooks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import _register_namedtuple


class EventCondition(NamedTuple):
    """The captions of a batch of timelines, and when each plays. An event with no tokens is padding."""

    tokens: Tensor  # [B,E,S,C]
    token_mask: Tensor  # bool [B,E,S]
    spans: Tensor  # seconds [B,E,2], half-open; or [B,E,3], with each event's weight last

    @classmethod
    def from_captions(
        cls, captions: Sequence[Sequence[Tensor]], spans: Sequence[Sequence[Sequence[float]]]
    ) -> "EventCondition":
        """Pad a ragged batch: for each sample, its captions' [length, C] tokens and their (start, end).

        A span may be (start, end, weight), where the weight multiplies the attention to its caption.
        """
        every = [caption for sample in captions for caption in sample]
        shape = len(captions), max(map(len, captions)), max(map(len, every))
        tokens = every[0].new_zeros(*shape, every[0].shape[-1])
        token_mask = torch.zeros(shape, dtype=torch.bool)
        padded_spans = torch.tensor([0.0, 0.0, 1.0]).repeat(*shape[:2], 1)
        for b, sample in enumerate(zip(captions, spans, strict=True)):
            for e, (caption, span) in enumerate(zip(*sample, strict=True)):
                if not -math.inf < span[0] < span[1] < math.inf:
                    raise ValueError(f"event {e} of sample {b} must end after it starts, but spans {tuple(span)}")
                if len(span) > 2 and not 0 < span[2] < math.inf:
                    raise ValueError(f"event {e} of sample {b} must have a weight above 0, not {span[2]}")
                tokens[b, e, : len(caption)] = caption
                token_mask[b, e, : len(caption)] = True
                padded_spans[b, e, : len(span)] = torch.as_tensor(span)
        if (padded_spans[..., 2] == 1).all():
            padded_spans = padded_spans[..., :2].contiguous()
        return cls(tokens, token_mask, padded_spans).to(tokens.device)

    def to(
        self, device: torch.device | str, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> "EventCondition":
        """Move everything, and cast the tokens alone: in bfloat16 a time of 4 s is already 30 ms off."""
        tokens, token_mask, spans = (part.to(device, non_blocking=non_blocking) for part in self)
        return EventCondition(tokens.to(dtype or tokens.dtype), token_mask, spans)

    def keep(self, samples: Tensor) -> "EventCondition":
        """The condition with no events for the samples where bool `samples` [B] is false."""
        return self._replace(token_mask=self.token_mask & samples[:, None, None])

    def at_least_two(self) -> "EventCondition":
        """Pad to two events of two tokens: the compiler makes a graph of its own for any smaller size."""
        if self.tokens.ndim != 4 or self.token_mask.shape != self.tokens.shape[:3]:
            shapes = f"{list(self.tokens.shape)} and {list(self.token_mask.shape)}"
            raise ValueError(f"tokens must be [B,E,S,C] and token_mask [B,E,S], not {shapes}")
        more_events, more_tokens = (max(0, 2 - size) for size in self.token_mask.shape[1:])
        if not (more_events or more_tokens):
            return self
        return EventCondition(
            pad(self.tokens, (0, 0, 0, more_tokens, 0, more_events)),
            pad(self.token_mask, (0, more_tokens, 0, more_events)),
            pad(self.spans, (0, 0, 0, more_events)),
        )

    def packed(self) -> tuple[Tensor, Tensor]:
        """Tokens [B,E,S,C] with each caption's own first and zeros after them, and the captions' lengths [B,E]."""
        mask, order = self.token_mask.bool().sort(dim=-1, descending=True, stable=True)
        tokens = self.tokens.gather(2, order[..., None].expand_as(self.tokens))
        return tokens.masked_fill(~mask[..., None], 0), mask.sum(-1)


class BoundEvents(NamedTuple):
    """Events tied to one video's frames. A model binds once a pass and hands the result to each of its layers."""

    tokens: Tensor  # [B,E,S,C], packed
    lengths: Tensor  # [B,E]
    offset: Tensor  # [B,F,E]
    bias: Tensor  # [B,F,E]
    presence: Tensor  # [B,F]: 1 inside an event, fading to 0 in a gap

    def mark_varying_sizes(self) -> None:
        """Tell the compiler which sizes follow the timeline, so that a new one compiles nothing."""
        for tensor, dimensions in ((self.tokens, [1, 2]), (self.lengths, [1]), (self.offset, [2]), (self.bias, [2])):
            torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


for _input in (EventCondition, BoundEvents):  # so that a saved `torch.export` program can name its inputs
    _register_namedtuple(_input, serialized_type_name=f"mev_wan.nn.{_input.__name__}")
    torch.serialization.add_safe_globals([_input])
