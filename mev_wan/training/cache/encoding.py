"""Making the missing tensors. A thread decodes the next clips while the VAE encodes, and stays two batches ahead."""

import logging
import math
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal

from mev_wan.data import Footage
from mev_wan.data.footage import read_clips
from mev_wan.errors import InputError
from mev_wan.models.wan.text import TEXTS_AT_ONCE
from mev_wan.progress import track
from mev_wan.training.cache.encoders import Encoders
from mev_wan.training.cache.manifest import Sample, content_key, is_finished, picture_frames, write_tensor
from mev_wan.training.cache.samples import Chosen

ENCODE_PIXELS = 2**21  # in one call of the VAE: many toy clips, or one real one
BATCHES_AHEAD = 2
_HEADER = 128  # bytes of a safetensors file with one tensor
_BLOCK = 4096
_RECORD_BYTES = 2048  # for each sample, in the manifest and the ledger

_Batch = tuple[list[str], NDArray[np.uint8] | None]  # clips' keys, and their frames if the video could be read

logger = logging.getLogger(__name__)


def clips_to_encode(chosen: Sequence[Chosen], missing: set[str]) -> list[list[Chosen]]:
    """The missing clips by take, each once though takes may share footage. The largest first, to even out the ranks."""
    by_take, left = defaultdict(list), set(missing)
    for one in chosen:
        if keys := left & {one.sample.latents, one.sample.pictures}:
            by_take[one.take.id].append(one)
            left -= keys
    return sorted(by_take.values(), key=lambda clips: -sum(math.prod(one.sample.shape) for one in clips))


def encode_clips(takes: Sequence[list[Chosen]], footage: Footage, encoders: Encoders, cache: Path) -> dict[str, str]:
    """Returns the error for each key whose video could not be read."""
    faults: dict[str, str] = {}
    batches, decoder = _batches(takes, footage, faults), ThreadPoolExecutor(1)
    coming = deque(decoder.submit(lambda: next(batches, None)) for _ in range(BATCHES_AHEAD))
    try:
        with track(range(sum(map(len, takes))), "Encoding videos", unit="clip") as bar:
            while batch := coming.popleft().result():
                coming.append(decoder.submit(lambda: next(batches, None)))
                keys, frames = batch
                if frames is not None:
                    _encode_batch(keys, frames, encoders, cache)
                bar.update(len(keys))
    finally:
        decoder.shutdown(cancel_futures=True)
    return faults


def _encode_batch(keys: list[str], frames: NDArray[np.uint8], encoders: Encoders, cache: Path) -> None:
    if new := [n for n, key in enumerate(keys) if not is_finished(cache, key)]:  # the others lack only pictures
        for n, latents in zip(new, encoders.encode_clips(frames[new]), strict=True):
            write_tensor(cache, keys[n], latents)
    if indices := picture_frames(frames.shape[1]):
        pictures = torch.cat([encoders.encode_clips(frames[:, [n]]) for n in indices], 2)
        for key, latents in zip(keys, pictures, strict=True):
            write_tensor(cache, content_key("pictures", key), latents)


def encode_texts(keys: Sequence[str], encoders: Encoders, cache: Path) -> None:
    for first in track(range(0, len(keys), TEXTS_AT_ONCE), "Encoding captions"):
        batch = keys[first : first + TEXTS_AT_ONCE]
        for key, embedding in zip(batch, encoders.encode_texts(batch), strict=True):
            write_tensor(cache, key, embedding)


def _batches(takes: Sequence[list[Chosen]], footage: Footage, faults: dict[str, str]) -> Iterator[_Batch]:
    waiting: dict[tuple[int, ...], dict[str, list[NDArray[np.uint8]]]] = defaultdict(dict)  # by shape, then by key

    def batch(shape: tuple[int, ...]) -> _Batch:
        clips = waiting.pop(shape)
        return list(clips), np.array(list(clips.values()))

    for clips in takes:
        unread, size = dict(enumerate(one.sample.latents for one in clips)), clips[0].sample.shape[1:]
        times = [one.group.source_times(one.sample.shape[0]) for one in clips]
        try:
            for index, frames in read_clips(footage, clips[0].take, times, *size):
                shape = len(frames), *size
                waiting[shape][unread.pop(index)] = frames
                if (len(waiting[shape]) + 1) * math.prod(shape) > ENCODE_PIXELS:
                    yield batch(shape)
        except InputError as error:
            faults |= {one.sample.latents: str(error) for one in clips}
            yield list(unread.values()), None
    yield from map(batch, list(waiting))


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
