"""Which samples make each batch of a run. The order, and every batch's noise, follow from the seed and the batch's
number alone, so a run needs no random state to resume, and the number of devices changes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mev_wan.training.cache.manifest import Sample


class Draw(NamedTuple):
    samples: list[Sample]  # of one bucket
    seed: int


class BatchOrder:
    """An endless sequence of batches. Each epoch uses every sample once: a bucket's last batch may be short."""

    def __init__(self, samples: Sequence[Sample], batch_size: int, seed: int) -> None:
        self.buckets: dict[tuple[int, int, int], list[Sample]] = defaultdict(list)
        for sample in samples:
            self.buckets[sample.shape].append(sample)
        self.batch_size, self.seed = batch_size, seed
        self.epoch_length = sum(-(-len(bucket) // batch_size) for bucket in self.buckets.values())

    def draws(self, numbers: range) -> Iterator[Draw]:
        current, batches = -1, []
        for number in numbers:
            epoch, position = divmod(number, self.epoch_length)
            if epoch != current:
                current, batches = epoch, self._epoch(epoch)
            yield Draw(batches[position], int(np.random.default_rng([self.seed, 1, number]).integers(2**63)))

    def _epoch(self, epoch: int) -> list[list[Sample]]:
        rng, batches = np.random.default_rng([self.seed, 0, epoch]), []
        for bucket in self.buckets.values():
            shuffled = [bucket[index] for index in rng.permutation(len(bucket))]
            batches += [shuffled[first : first + self.batch_size] for first in range(0, len(bucket), self.batch_size)]
        return [batches[index] for index in rng.permutation(len(batches))]
