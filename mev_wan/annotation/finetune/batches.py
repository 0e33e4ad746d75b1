"""Examples as tensors, built by the code that builds a local model's questions."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from mev_wan.annotation.finetune.corpus import Example
from mev_wan.annotation.segmenting.prompted import FPS
from mev_wan.data import Footage
from mev_wan.errors import InputError
from mev_wan.vlm.frames import Frames
from mev_wan.vlm.local.chat import Chat

MAX_FAULTS_IN_A_ROW = 20

logger = logging.getLogger(__name__)


class AnswerBatch(NamedTuple):
    """One example: clips differ too much in length to gain from padding them together."""

    inputs: dict[str, Tensor]  # the question, then all of the answer but its last token
    answer: Tensor


class AnswerBatches(Dataset[AnswerBatch]):
    """Endless. Batch n follows from the seed and n alone, so a run needs no random state to resume."""

    def __init__(
        self, examples: Sequence[Example], footage: Footage, chat: Chat, max_frames: int, context: int, seed: int
    ) -> None:
        self.examples, self.footage, self.chat = examples, footage, chat
        self.max_frames, self.context, self.seed = max_frames, context, seed

    def __getitem__(self, number: int) -> AnswerBatch:
        """The next example stands in for one whose video is damaged, which would otherwise stop every rerun."""
        for later in range(number, number + min(MAX_FAULTS_IN_A_ROW, 2 * len(self.examples))):
            epoch, position = divmod(later, len(self.examples))
            example = self.examples[_order(self.seed, epoch, len(self.examples))[position]]
            try:
                return self.batch(example)
            except InputError as error:
                fault = f"take {example.take.id}, {example.start:g}–{example.end:g} s: {error}"
                logger.warning("skipped %s", fault)
        raise InputError(f"no example can be read. The last fault: {fault}")

    def batch(self, example: Example) -> AnswerBatch:
        take, start, end, prompt, value = example
        height, width = self.footage.size(take)
        read = partial(self.footage.stream, take, height=height, width=width)
        frames = Frames.spread(read, start, end - start, FPS, self.max_frames)
        inputs, answer = self.chat.inputs(frames, prompt), torch.tensor(self.chat.answer_tokens(value))
        question, given = inputs["input_ids"], answer[None, :-1]
        if (length := question.shape[1] + len(answer)) > self.context:
            raise InputError(f"{length:,} tokens do not fit the model's {self.context:,}; lower data.max_frames")
        tails = {"input_ids": given, "attention_mask": torch.ones_like(given)}
        for name, tensor in inputs.items():
            if tensor.shape == question.shape:  # any other value for each token is its type, and text is 0
                inputs[name] = torch.cat([tensor, tails.get(name, torch.zeros_like(given)).to(tensor.dtype)], dim=1)
        return AnswerBatch(inputs, answer)


@lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
