"""Making the missing tensors. A thread decodes the next clips while the VAE encodes, and stays two batches ahead."""

import logging
import math
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal

from mev_wan.data import Footage, Take
from mev_wan.data.footage import read_clips
from mev_wan.errors import InputError
from mev_wan.models.wan.text import TEXTS_AT_ONCE
from mev_wan.progress import track
from mev_wan.training.cache.encoders import Encoders
from mev_wan.training.cache.manifest import Sample, content_key, picture_frames
from mev_wan.training.cache.samples import TakeSamples
from mev_wan.training.cache.store import is_finished, write_tensor

Item = TypeVar("Item")

ENCODE_PIXELS = 2**21  # in one call of the VAE: many toy clips, or one real one
BATCHES_AHEAD = 2
_HEADER = 128  # bytes of a safetensors file with one tensor
_BLOCK = 4096
_RECORD_BYTES = 2048  # for each sample, in the manifest and the ledger

logger = logging.getLogger(__name__)


class TakeClips(NamedTuple):
    """The clips to make from one take."""

    take: Take
    size: tuple[int, int]
    times: dict[str, NDArray[np.float64]]  # by key


def clips_to_encode(takes: Sequence[TakeSamples], missing: set[str]) -> list[TakeClips]:
    """Each missing clip once, though takes may share footage. The largest first, so that ranks get even shares."""
    works, left = [], set(missing)
    for chosen in takes:
        pairs = zip(chosen.groups, chosen.samples, strict=True)
        if times := {s.latents: group.source_times(s.shape[0]) for group, s in pairs if left & {s.latents, s.pictures}}:
            works.append(TakeClips(chosen.take, chosen.samples[0].shape[1:], times))
            left.difference_update(*((s.latents, s.pictures) for s in chosen.samples))
    return sorted(works, key=lambda work: -math.prod(work.size) * sum(map(len, work.times.values())))


def encode_clips(works: Sequence[TakeClips], footage: Footage, encoders: Encoders, cache: Path) -> dict[str, str]:
    """Returns the error for each key whose video could not be read."""
    faults: dict[str, str] = {}
    with _read_ahead(_batches(works, footage, faults)) as batches:
        for keys, frames in batches:
            if new := [n for n, key in enumerate(keys) if not is_finished(cache, key)]:  # others lack only pictures
                for n, latents in zip(new, encoders.encode_clips(frames[new]), strict=True):
                    write_tensor(cache, keys[n], latents)
            if chosen := picture_frames(frames.shape[1]):
                pictures = torch.cat([torch.stack([*encoders.encode_clips(frames[:, [n]])]) for n in chosen], 2)
                for key, latents in zip(keys, pictures, strict=True):
                    write_tensor(cache, content_key("pictures", key), latents)
    return faults


def encode_texts(keys: Sequence[str], encoders: Encoders, cache: Path) -> None:
    for first in track(range(0, len(keys), TEXTS_AT_ONCE), "Encoding captions"):
        batch = keys[first : first + TEXTS_AT_ONCE]
        for key, embedding in zip(batch, encoders.encode_texts(batch), strict=True):
            write_tensor(cache, key, embedding)


def _batches(
    works: Sequence[TakeClips], footage: Footage, faults: dict[str, str]
) -> Iterator[tuple[list[str], NDArray[np.uint8]]]:
    waiting: dict[tuple[int, ...], dict[str, list[NDArray[np.uint8]]]] = defaultdict(dict)  # by shape, then by key
    largest = max((math.prod(work.size) * len(times) for work in works for times in work.times.values()), default=0)
    # One buffer for the VAE and one for each batch ahead, reused: allocating takes as long as resizing the frames.
    buffers = cycle([np.empty(3 * max(largest, ENCODE_PIXELS), np.uint8) for _ in range(1 + BATCHES_AHEAD)])

    def batch(shape: tuple[int, ...]) -> tuple[list[str], NDArray[np.uint8]]:
        clips = waiting.pop(shape)
        frames = [frame for clip in clips.values() for frame in clip]
        pixels = next(buffers)[: len(frames) * frames[0].size].reshape(len(frames), *frames[0].shape)
        return list(clips), np.stack(frames, out=pixels).reshape(len(clips), *shape, 3)

    for work in track(works, "Encoding videos"):
        keys = list(work.times)
        try:
            for index, frames in read_clips(footage, work.take, list(work.times.values()), *work.size):
                shape = len(frames), *work.size
                waiting[shape][keys[index]] = frames
                if (len(waiting[shape]) + 1) * math.prod(shape) > ENCODE_PIXELS:
                    yield batch(shape)
        except InputError as error:
            faults |= dict.fromkeys(keys, str(error))
    yield from map(batch, list(waiting))


@contextmanager
def _read_ahead(items: Iterator[Item]) -> Iterator[Iterator[Item]]:
    pool = ThreadPoolExecutor(1)

    def results() -> Iterator[Item]:
        coming = deque(pool.submit(lambda: next(items, None)) for _ in range(BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(lambda: next(items, None)))
            yield item

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


def missing_keys(cache: Path, samples: Sequence[Sample], encoders: Encoders) -> set[str]:
    """The tensors still to be made. Says how much room they need, and refuses if there is less."""
    wanted = {encoders.text_key("")}.union(*(sample.keys for sample in samples))
    missing = {key for key in wanted if not is_finished(cache, key)}
    clips = {s.latents: encoders.clip_bytes(s.shape) for s in samples if missing & {s.latents, s.pictures}}
    texts = encoders.text_bytes(missing & encoders.texts.keys())
    blocks = sum((size + _HEADER) // _BLOCK + 1 for size in [*clips.values(), *texts])
    needed, free = blocks * _BLOCK + len(samples) * _RECORD_BYTES, shutil.disk_usage(cache).free
    work = f"{len(clips):,} clips and {len(texts):,} texts to encode need {decimal(needed)}"
    if needed > free:
        raise InputError(
            f"{cache}: {work}, and only {decimal(free)} is free; "
            "make room, or cache less with `prompts=short`, a smaller size or, with `paper`, `longest_only`"
        )
    logger.info("%s, of %s free; %s are cached already", work, decimal(free), f"{len(wanted - missing):,}")
    return missing
