"""Batches from the latent cache."""

import signal
from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from mev_wan.errors import InputError
from mev_wan.files.stored import open_tensors
from mev_wan.models.wan.text import pad_texts
from mev_wan.nn import EventCondition
from mev_wan.timeline import latent_frame_times
from mev_wan.training.cache.manifest import TENSOR, Manifest, Sample, tensor_path
from mev_wan.training.cache.store import is_finished
from mev_wan.training.order import BatchOrder, Draw
from mev_wan.training.recipe import Recipe
from mev_wan.training.signals import STOP_SIGNALS

TICKS = 1_000_000  # a second


class Batch(NamedTuple):
    latents: Tensor
    text: Tensor
    empty_text: Tensor  # [1,S,C], what guidance's unconditional pass reads
    caption_tokens: Tensor
    caption_mask: Tensor
    span_ticks: Tensor  # times are integers, since a precision plugin may cast a batch's floats to bfloat16
    frame_ticks: Tensor
    seed: int

    @property
    def events(self) -> EventCondition:
        return EventCondition(self.caption_tokens, self.caption_mask, self.span_ticks.float() / TICKS)

    @property
    def frame_times(self) -> Tensor:
        return (self.frame_ticks.float() / TICKS).expand(len(self.latents), -1)


class CachedBatches(Dataset[Batch]):
    def __init__(self, recipe: Recipe, manifest: Manifest, frame_stride: int) -> None:
        self.cache, self.settings, self.frame_stride = recipe.cache, manifest.settings, frame_stride
        self.empty_prompt, self.prompt, self.captions = manifest.empty_prompt, recipe.data.prompt, recipe.data.captions
        self.flat = recipe.adapter.event_preset == "flat"
        if (self.flat or self.captions == "cut") and any(sample.flat_prompt is None for sample in manifest.samples):
            raise InputError(f"{self.cache}: this baseline needs a cache from `mev-wan prepare --baselines`")
        if self.prompt != "random" and not any(self.prompt in sample.prompts for sample in manifest.samples):
            raise InputError(f"{self.cache}: no sample has a {self.prompt} caption; choose another data.prompt")
        for key in {self.empty_prompt}.union(*(sample.keys for sample in manifest.samples)):
            if not is_finished(self.cache, key):
                raise InputError(
                    f"{tensor_path(self.cache, key)}: missing or cut short; run `mev-wan prepare` again to restore it"
                )

    def __getitem__(self, draw: Draw) -> Batch:
        random, length = Random(draw.seed), self.settings.max_sequence_length
        prompts = [self._prompt(sample, random) for sample in draw.samples]
        captions, spans = zip(*map(self._events, draw.samples), strict=True)
        texts = {key: self._load(key) for key in {self.empty_prompt}.union(prompts, *captions)}
        events = EventCondition.from_captions([[texts[key] for key in keys] for keys in captions], spans)
        frame_times = latent_frame_times(draw.samples[0].shape[0], self.settings.fps, self.frame_stride)
        return Batch(
            latents=torch.stack([self._load(sample.latents) for sample in draw.samples]),
            text=pad_texts([texts[key] for key in prompts], length),
            empty_text=pad_texts([texts[self.empty_prompt]], length),
            caption_tokens=events.tokens,
            caption_mask=events.token_mask,
            span_ticks=(events.spans * TICKS).round().long(),
            frame_ticks=torch.from_numpy(frame_times * TICKS).round().long(),
            seed=draw.seed,
        )

    def _prompt(self, sample: Sample, random: Random) -> str:
        """A take that lacks the chosen length gives the first that it has."""
        if self.flat and sample.flat_prompt is not None:
            return sample.flat_prompt
        available = list(sample.prompts.values())
        return random.choice(available) if self.prompt == "random" else sample.prompts.get(self.prompt, available[0])

    def _events(self, sample: Sample) -> tuple[list[str], list[tuple[float, float]]]:
        if self.captions == "cut" and sample.cut_captions is not None:
            edges = np.linspace(0, sample.shape[0] / self.settings.fps, len(sample.cut_captions) + 1)
            return sample.cut_captions, list(pairwise(edges.tolist()))
        return sample.captions, sample.spans

    def _load(self, key: str) -> Tensor:
        with open_tensors(tensor_path(self.cache, key)) as file:
            return file.get_tensor(TENSOR)


class _Draws(Sampler[Draw]):
    def __init__(self, order: BatchOrder, numbers: range) -> None:
        self.order, self.numbers = order, numbers

    def __iter__(self) -> Iterator[Draw]:
        return self.order.draws(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)


def make_loader(batches: CachedBatches, order: BatchOrder, numbers: range, workers: int) -> DataLoader[Batch]:
    """The batches with these numbers, as one long epoch."""
    return DataLoader(
        batches,
        batch_size=None,
        sampler=_Draws(order, numbers),
        num_workers=workers,
        worker_init_fn=outlive_stop_signals,
        pin_memory=torch.cuda.is_available(),
    )


def outlive_stop_signals(_: int) -> None:
    """SLURM and Ctrl-C signal every process of a job, and the step under way still needs its batches."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
