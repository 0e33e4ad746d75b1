"""The Lightning data module: batches from the latent cache.

Each batch's samples and noise follow from the seed and the batch's number alone. So a run needs no random state to
resume, and the number of devices changes nothing.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from mev_wan.errors import InputError
from mev_wan.models.wan.text import pad_texts
from mev_wan.nn import EventCondition
from mev_wan.timeline import latent_frame_times
from mev_wan.timeline.frames import latent_position
from mev_wan.training.batch import EventBatch, Keyframes
from mev_wan.training.cache.held_out import CacheSplit
from mev_wan.training.cache.manifest import Manifest, Sample, check_tensors, picture_frames, read_manifest, read_tensor
from mev_wan.training.engine.signals import outlive_stop_signals

PromptChoice = Literal["short", "middle", "long", "random", "flat"]

KEYFRAME_COUNTS = (0, 0, 1, 1, 2, 3)  # a batch has one of these

logger = logging.getLogger(__name__)


class Draw(NamedTuple):
    samples: list[Sample]  # of one bucket
    seed: int
    counts: bool = True


class EventDataModule(LightningDataModule):
    """A cache from `mev-wan prepare`. Withdrawn videos are left out, and the validation split never trains."""

    def __init__(
        self,
        cache: str | Path,
        batch_size: int = 1,
        *,
        num_workers: int = 0,
        prompt: PromptChoice = "short",  # the global caption; "flat" lists the events in it
        captions: Literal["annotated", "cut"] = "annotated",
        max_speedup: float | None = None,
        validation_count: int = 32,
        validate_on_training: bool = False,  # where the cache has no validation split
        context_parallel: int = 1,  # neighbouring ranks that share each batch
        seed: int = 0,
    ) -> None:
        super().__init__()
        if min(batch_size, validation_count, context_parallel) < 1:
            raise InputError("batch_size, validation_count and context_parallel must each be at least 1")
        self.cache, self.num_workers, self.context = Path(cache).expanduser(), num_workers, context_parallel
        self.manifest, split = read_manifest(self.cache), CacheSplit(self.cache)
        self.manifest.samples = split.usable(self.manifest.samples)
        self.batches = CachedBatches(self.cache, self.manifest, prompt, captions)

        cap, every = max_speedup or float("inf"), [s for s in self.manifest.samples if s.split == "train"]
        self.training_samples = [sample for sample in every if sample.speedup <= cap]
        self.too_fast = [sample for sample in every if sample.speedup > cap]
        if not self.training_samples:
            raise InputError(f"{cache}: no training sample" + (f" within data.max_speedup, {cap:g}" if every else ""))
        if self.too_fast:
            logger.warning("%d samples play over %g times as fast as life, and are left out", len(self.too_fast), cap)
        self.video_names = split.names_of(self.training_samples)
        self.held_out = [sample for sample in self.manifest.samples if sample.split == "validation"]
        self.validation_samples = self.examples(validation_count) if self.held_out or validate_on_training else []
        self.order = BatchOrder(self.training_samples, batch_size, seed)
        self.drawn = 0  # batches so far, over all ranks
        self.epoch_length: int | None = None  # in batches on each rank; by default, one pass over the samples

    @property
    def validation_metric(self) -> str:
        return "validation_loss" if self.held_out else "fixed_noise_training_loss"

    def examples(self, count: int) -> list[Sample]:
        """Samples from all over the validation split, or the training split where there is none."""
        pool = self.held_out or self.training_samples
        return pool[:: max(1, len(pool) // count)][:count]

    def replica(self) -> tuple[int, int]:
        """This rank's data-parallel index, and the number of them. Context-parallel ranks share one."""
        rank, ranks = (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)
        return rank // self.context, max(1, ranks // self.context)

    def train_dataloader(self) -> DataLoader[EventBatch]:
        return self._loader(_TrainingDraws(self), self.num_workers)

    def val_dataloader(self) -> Any:
        """One sample at a time, at the same noise every time, so that the loss moves only with the weights."""
        if not (count := len(self.validation_samples)):
            return []
        replica, replicas = self.replica()
        # Sharded ranks must make equally many passes, so some repeat a sample.
        numbers = range(replica, count + -count % replicas, replicas)
        return self._loader(_FixedDraws([Draw([self.validation_samples[n % count]], n, n < count) for n in numbers]), 0)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer is not None and self.trainer.training:
            self.drawn += self.replica()[1]
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self.drawn}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.drawn = state_dict["drawn"]

    def _loader(self, draws: "_FixedDraws", workers: int) -> DataLoader[EventBatch]:
        managed = self.trainer is not None  # it ends the workers; Python's own exit would wait on them for ever
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=draws,
            num_workers=workers,
            persistent_workers=workers > 0 and managed,
            worker_init_fn=outlive_stop_signals if managed else None,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),  # or each pass would draw from torch's global one
        )


class _FixedDraws(DistributedSampler[Draw]):
    """One rank's share. It is a DistributedSampler so that Lightning does not split it again."""

    shuffle = False

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.draws = draws

    def __iter__(self) -> Iterator[Draw]:
        return iter(self.draws)

    def __len__(self) -> int:
        return len(self.draws)


class _TrainingDraws(_FixedDraws):
    def __init__(self, data: EventDataModule) -> None:
        self.data, self.end = data, 0

    def __iter__(self) -> Iterator[Draw]:
        # A Trainer may stop in mid-epoch, so its batches are counted. Without one, each pass is a full epoch.
        first = self.end if self.data.trainer is None else self.data.drawn
        replica, replicas = self.data.replica()
        self.end = first + len(self) * replicas
        yield from self.data.order.draws(range(first + replica, self.end, replicas))

    def __len__(self) -> int:
        return self.data.epoch_length or -(-self.data.order.epoch_length // self.data.replica()[1])


class BatchOrder:
    """An endless sequence of batches. Each epoch uses every sample once: a bucket's last batch may be short."""

    def __init__(self, samples: Sequence[Sample], batch_size: int, seed: int) -> None:
        self.buckets: dict[tuple[int, int, int], list[Sample]] = defaultdict(list)
        for sample in samples:
            self.buckets[sample.shape].append(sample)
        self.batch_size, self.seed = batch_size, seed
        self.epoch_length = sum(-(-len(bucket) // batch_size) for bucket in self.buckets.values())

    def draws(self, numbers: range) -> Iterator[Draw]:
        batches_of = lru_cache(maxsize=1)(self._epoch)
        for number in numbers:
            epoch, position = divmod(number, self.epoch_length)
            yield Draw(batches_of(epoch)[position], int(np.random.default_rng([self.seed, 1, number]).integers(2**63)))

    def _epoch(self, epoch: int) -> list[list[Sample]]:
        rng, batches = np.random.default_rng([self.seed, 0, epoch]), []
        for bucket in self.buckets.values():
            shuffled = [bucket[index] for index in rng.permutation(len(bucket))]
            batches += [shuffled[first : first + self.batch_size] for first in range(0, len(bucket), self.batch_size)]
        return [batches[index] for index in rng.permutation(len(batches))]


class CachedBatches(Dataset[EventBatch]):
    """Reads a draw's tensors from the cache."""

    def __init__(self, cache: Path, manifest: Manifest, prompt: PromptChoice, captions: str) -> None:
        self.cache, self.settings, self.empty_prompt = cache, manifest.settings, manifest.empty_prompt
        self.prompt, self.captions = prompt, captions
        if (prompt == "flat" or captions == "cut") and any(sample.flat_prompt is None for sample in manifest.samples):
            raise InputError(f"{cache}: this baseline needs a cache from `mev-wan prepare --baselines`")
        if prompt not in ("random", "flat") and not any(prompt in sample.prompts for sample in manifest.samples):
            raise InputError(f"{cache}: no sample has a {prompt} caption; choose another data.prompt")
        check_tensors(cache, manifest)

    def __getitem__(self, draw: Draw) -> EventBatch:
        random, length = Random(draw.seed), self.settings.max_sequence_length
        prompts = [self._prompt(sample, random) for sample in draw.samples]
        captions, spans = zip(*map(self._events, draw.samples), strict=True)
        texts = {key: read_tensor(self.cache, key) for key in {self.empty_prompt}.union(prompts, *captions)}
        latents = torch.stack([read_tensor(self.cache, sample.latents) for sample in draw.samples])
        frames = draw.samples[0].shape[0]
        stride = (frames - 1) // (latents.shape[2] - 1) if frames > 1 else 1
        times = torch.from_numpy(latent_frame_times(frames, self.settings.fps, stride)).float()
        return EventBatch(
            latents,
            pad_texts([texts[key] for key in prompts], length),
            EventCondition.from_captions([[texts[key] for key in keys] for keys in captions], spans),
            times.repeat(len(latents), 1),
            empty_text=pad_texts([texts[self.empty_prompt]], length),
            seed=draw.seed,
            counts=draw.counts,
            keyframes=self._keyframes(draw.samples, random, stride),
        )

    def _keyframes(self, samples: Sequence[Sample], random: Random, stride: int) -> Keyframes | None:
        if not (keys := [sample.pictures for sample in samples if sample.pictures]):
            return None
        frames = picture_frames(samples[0].shape[0])
        chosen = random.sample(range(len(frames)), min(random.choice(KEYFRAME_COUNTS), len(frames)))
        times = torch.tensor([(frames[n] + 0.5) / self.settings.fps for n in chosen]).repeat(len(keys), 1)
        latents = torch.stack([read_tensor(self.cache, key)[:, chosen] for key in keys])
        return Keyframes(latents, [latent_position(frames[n], stride) for n in chosen], times)

    def _prompt(self, sample: Sample, random: Random) -> str:
        """If the video has no global caption of the chosen length, its shortest is used."""
        if self.prompt == "flat" and sample.flat_prompt is not None:
            return sample.flat_prompt
        available = list(sample.prompts.values())
        return random.choice(available) if self.prompt == "random" else sample.prompts.get(self.prompt, available[0])

    def _events(self, sample: Sample) -> tuple[list[str], list[tuple[float, float]]]:
        if self.captions == "cut" and sample.cut_captions is not None:
            edges = np.linspace(0, sample.shape[0] / self.settings.fps, len(sample.cut_captions) + 1)
            return sample.cut_captions, list(pairwise(edges.tolist()))
        return sample.captions, sample.spans
