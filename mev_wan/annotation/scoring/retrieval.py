"""Retrieval recall between captions and videos, embedded by an image-text model such as SigLIP or CLIP."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mev_wan.errors import InputError, first_line
from mev_wan.evaluation.features import FrameEncoder

DEFAULT_JOINT = "google/siglip2-base-patch16-224"

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")


class JointEncoder(FrameEncoder):
    def load(self) -> None:
        _ = self._tokenizer

    def video(self, frames: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The mean of its frames, of unit length."""
        return _unit(self(frames).mean(axis=0))

    def text(self, caption: str) -> NDArray[np.float32]:
        """The mean of its pieces, each weighed by its tokens, of unit length."""
        import torch

        network, pieces = self._loaded[1], self.pieces(caption)
        # SigLIP reads its last position, and was trained with full padding.
        inputs = self._tokenizer(pieces, padding="max_length", max_length=self._context, return_tensors="pt")
        with torch.inference_mode():
            vectors = network.get_text_features(**inputs.to(network.device)).pooler_output.cpu().numpy()
        return _unit(np.array(list(map(self._tokens, pieces)), np.float32) @ _unit(vectors))

    def pieces(self, caption: str) -> list[str]:
        """The caption in as few runs of whole sentences as fit the model's context, so that no word is cut off."""
        pieces: list[str] = []
        for sentence in _SENTENCE_END.split(caption.strip().lower()):  # these models were trained on lower case
            for part in self._halved(sentence):
                if pieces and self._tokens(longer := f"{pieces[-1]} {part}".strip()) <= self._context:
                    pieces[-1] = longer
                else:
                    pieces.append(part)
        return pieces

    def _halved(self, text: str) -> Iterator[str]:
        if len(text) < 2 or self._tokens(text) <= self._context:
            yield text
            return
        middle = text.rfind(" ", len(text) // 4, len(text) // 2 + 1)
        middle = middle if middle > 0 else len(text) // 2
        yield from self._halved(text[:middle].strip())
        yield from self._halved(text[middle:].strip())

    def _tokens(self, text: str) -> int:
        return len(self._tokenizer(text, verbose=False)["input_ids"])

    @property
    def _context(self) -> int:
        return int(self._loaded[1].config.text_config.max_position_embeddings)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not hasattr(self._loaded[1], "get_text_features"):
            raise InputError(f"{self.model}: has no text encoder; retrieval needs a model such as SigLIP or CLIP")
        try:
            return AutoTokenizer.from_pretrained(self.model, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"{self.model}: its tokenizer cannot be loaded: {first_line(error)}") from None


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


RANKS = (1, 5, 10)
TIE = 1e-9  # two products of equal vectors may differ by rounding
QUERIES = 512  # at a time, so that memory grows linearly


def recall_at(queries: ArrayLike, gallery: ArrayLike, ranks: tuple[int, ...] = RANKS) -> dict[int, float]:
    """For each k, the share of queries i that have gallery item i among their k nearest, by dot product.

    A tie counts as a random order would on average, so that one caption for every video scores as chance does.
    """
    queries, gallery = np.asarray(queries, np.float64), np.asarray(gallery, np.float64)
    hits = np.zeros(len(ranks))
    for first in range(0, len(queries), QUERIES):
        scores = queries[first : first + QUERIES] @ gallery.T
        lead = scores - scores.diagonal(first)[:, None]
        ahead, tied = (lead > TIE).sum(axis=1), (abs(lead) <= TIE).sum(axis=1)
        hits += np.clip((np.array(ranks)[:, None] - ahead) / tied, 0, 1).sum(axis=1)
    return dict(zip(ranks, (hits / len(queries)).tolist(), strict=True))
