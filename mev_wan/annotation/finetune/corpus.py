"""A recipe's annotations and videos, as training and validation examples. Imports no torch."""

import math
from itertools import pairwise, product
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.annotation.segmenting.prompted import StatusAnswer, segment_answer, segment_prompt
from mev_wan.annotation.videos import annotated_span
from mev_wan.data import Footage, Skipped, Splits, Take, read_annotations
from mev_wan.data.annotations.takes import skipping
from mev_wan.data.splits import Split, content_of, unannotated
from mev_wan.errors import InputError
from mev_wan.files.content import hash_text
from mev_wan.files.stored import read_stored

MAX_UNFILMED = 0.5  # seconds between a take's per-event files, for which a frame would stand still
MAX_CLIPS = 1000  # of one take; more means times in the wrong unit


class Example(NamedTuple):
    take: Take
    start: float
    end: float
    prompt: str
    answer: StatusAnswer


class Corpus(NamedTuple):
    footage: Footage
    training: list[Example]
    validation: list[Example]
    skipped: list[Skipped]

    def fingerprint(self) -> str:
        facts = [(e.take.id, e.start, e.end, e.prompt, e.answer.model_dump_json()) for e in self.training]
        return hash_text(repr(facts))[:12]


def read_corpus(recipe: SegmenterRecipe) -> Corpus:
    """With a split manifest, no test or withdrawn video is used, under any name. With none, every take trains."""
    skipped: list[Skipped] = []
    takes = read_annotations(recipe.annotations, skipped.append, time_unit=recipe.time_unit, uncaptioned=True)
    footage = Footage(recipe.videos)
    splits = _splits(recipe.split, takes, footage, skipped) if recipe.split else {take.id: "train" for take in takes}
    training, validation = (
        _examples([take for take in takes if splits.get(take.id) == split], footage, recipe, skipped)
        for split in ("train", "validation")
    )
    if not training:
        cause = f"The first fault: {skipped[0]}" if skipped else f"{recipe.split} puts no take in the train split"
        raise InputError(f"{recipe.annotations}: nothing to train on. {cause}")
    return Corpus(footage, training, validation, skipped)


def _splits(path: Path, takes: list[Take], footage: Footage, skipped: list[Skipped]) -> dict[str, Split]:
    """The footage is hashed, as the manifest may not know which videos are copies."""
    manifest = read_stored(path, Splits)
    videos = takes + unannotated(manifest.held_out(), takes)
    hashes, _ = footage.fingerprints(videos)  # a training take's fault is listed with its examples
    manifest = manifest.named_as(content_of(takes, hashes))
    splits = manifest.for_training(content_of(videos, hashes))
    for take in takes:
        if take.id not in manifest:
            skipped.append(Skipped(f"take {take.id}", f"not in {path}"))
        elif splits.get(take.id) != manifest.of(take.id):
            skipped.append(Skipped(f"take {take.id}", "a copy of it is held out or withdrawn"))
    return splits


def _examples(takes: list[Take], footage: Footage, recipe: SegmenterRecipe, skipped: list[Skipped]) -> list[Example]:
    """One for each target and clip. A take's annotated part is cut into as few equal clips as `max_seconds` allows.

    A dataset of multi-event takes alone would teach the model never to say "single", so single events join them.
    """
    clips, singles, examples = [], [], []
    longest, share = recipe.data.max_seconds, recipe.data.single_event_share
    for take in takes:
        with skipping(f"take {take.id}", skipped):
            footage.media(take)
            start, end = annotated_span(take)
            if (count := math.ceil((end - start) / longest)) > MAX_CLIPS:
                raise InputError(f"its {end - start:g} s would make more than {MAX_CLIPS:,} clips")
            clips += [(take, *span) for span in pairwise(np.linspace(start, end, count + 1).tolist())]
            if len(events := take.timeline.events) > 1:
                singles += [(take, event.start, min(event.end, event.start + longest)) for event in events]
    clips += Random(recipe.seed).sample(singles, min(len(singles), round(len(clips) * share / (1 - share))))

    for (take, start, end), target in product(clips, dict.fromkeys(recipe.targets)):
        with skipping(f"take {take.id}, {start:g}–{end:g} s, {target}", skipped):
            if (unfilmed := footage.unfilmed_seconds(take, start, end)) > MAX_UNFILMED:
                raise InputError(f"{unfilmed:.2f} s of it lies between its events' files")
            answer = segment_answer(take, target, start, end)
            examples.append(Example(take, start, end, segment_prompt(target, end - start), answer))
    return examples
