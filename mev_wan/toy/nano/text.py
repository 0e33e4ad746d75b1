"""nano's tokenizer and UMT5 encoder.

A real text encoder gives each word's position and context. This one learns just that, from the prompts alone: for each
token, its word, its clause's colour, direction and position, and the number of clauses. It never sees a time.
"""

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from mev_wan.timeline import Timeline
from mev_wan.toy import world
from mev_wan.toy.nano.optimise import minimise

WIDTH = 64
BATCH_SIZE = 64
PAD, END, UNKNOWN = "<pad>", "</s>", "<unk>"


def make_tokenizer() -> PreTrainedTokenizerFast:
    words = sorted({".", ",", "then", *" ".join([world.PROMPT, *world.CAPTIONS]).split()})
    vocabulary = {word: index for index, word in enumerate([PAD, END, UNKNOWN, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, vocabulary[END])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END, unk_token=UNKNOWN)


def random_flat_prompt(timeline: Timeline, rng: np.random.Generator) -> str:
    """The events in order, as people vary it: with or without the scene, and a full stop."""
    return Timeline(world.PROMPT if rng.random() < 0.8 else "", timeline.events).flat_prompt() + rng.choice(["", "."])


def train_text_encoder(tokenizer: PreTrainedTokenizerFast, steps: int, rng: np.random.Generator) -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=len(tokenizer), d_model=WIDTH, d_kv=16, d_ff=128, num_layers=2, num_heads=4, dropout_rate=0.0
    )
    encoder = UMT5EncoderModel(config)
    classes = [len(tokenizer), len(world.COLOURS) + 1, len(world.DIRECTIONS) + 1] + [world.MAX_EVENTS + 1] * 2
    probe = nn.Linear(WIDTH, sum(classes))

    def loss_at(_: int) -> Tensor:
        timelines = [world.random_timeline(rng) for _ in range(BATCH_SIZE)]
        prompts = [random_flat_prompt(timeline, rng) for timeline in timelines]
        batch = tokenizer([*prompts, world.PROMPT, f"{world.PROMPT}.", ""], padding=True, return_tensors="pt")
        clauses = [[event.caption for event in timeline.events] for timeline in timelines] + [[]] * 3
        mask = batch.attention_mask.bool()
        labels = [
            label
            for ids, real, captions in zip(batch.input_ids, mask, clauses, strict=True)
            for label in _labels(ids[real].tolist(), captions, tokenizer.convert_tokens_to_ids("the"))
        ]
        logits = probe(encoder(batch.input_ids, mask).last_hidden_state[mask]).split(classes, 1)
        # Smoothed labels stop the states drifting apart, so those with one meaning end up alike.
        losses = [cross_entropy(x, y, label_smoothing=0.1) for x, y in zip(logits, torch.tensor(labels).T, strict=True)]
        return torch.stack(losses).mean()

    minimise("nano: text encoder", nn.ModuleList([encoder, probe]), loss_at, steps, learning_rate=1e-2)
    return encoder.eval()


def _labels(ids: list[int], captions: list[str], clause_opener: int) -> list[tuple[int, ...]]:
    """For each token: its word, its clause's colour, direction and number (0 before any clause), and the count."""
    meanings = [(0, 0)] + [
        (1 + list(world.COLOURS).index(colour), 1 + list(world.DIRECTIONS).index(way))
        for colour, way in (world.CAPTIONS[caption] for caption in captions)
    ]
    numbers = np.cumsum(np.equal(ids, clause_opener)).tolist()
    return [(word, *meanings[number], number, len(captions)) for word, number in zip(ids, numbers, strict=True)]
