"""Annotated takes as questions with their right answers."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.annotation.segmenting.prompts import StatusAnswer, Target, segment_answer, segment_prompt
from mev_wan.data import Footage, Skipped, Take
from mev_wan.errors import InputError

MAX_UNFILMED = 0.5  # seconds between a take's per-event files, for which a frame would stand still
MAX_CLIPS = 1000  # of one take; more means times in the wrong unit

Stretch = tuple[Take, float, float]


class Example(NamedTuple):
    take: Take
    start: float
    end: float
    prompt: str
    answer: StatusAnswer


def make_examples(
    takes: Sequence[Take], footage: Footage, recipe: SegmenterRecipe
) -> tuple[list[Example], list[Skipped]]:
    """One for each stretch and target, and what had to be left out.

    A dataset of multi-event takes alone would teach the model never to say "single", so single events join them.
    """
    clips: list[Stretch] = []
    singles: list[Stretch] = []
    skipped = []
    for take in takes:
        try:
            footage.media(take)
            clips += _equal_clips(take, recipe.data.max_seconds)
        except InputError as error:
            skipped.append(Skipped(f"take {take.id}", str(error)))
            continue
        if len(events := take.timeline.events) > 1:
            singles += [(take, event.start, min(event.end, event.start + recipe.data.max_seconds)) for event in events]
    share = recipe.data.single_event_share
    clips += Random(recipe.seed).sample(singles, min(len(singles), round(len(clips) * share / (1 - share))))

    examples = []
    for take, start, end in clips:
        for target in dict.fromkeys(recipe.targets):
            try:
                examples.append(_example(footage, take, start, end, target))
            except InputError as error:
                cause = str(error).removeprefix(f"take {take.id}: ")
                skipped.append(Skipped(f"take {take.id}, {start:g}–{end:g} s, {target}", cause))
    return examples, skipped


def _equal_clips(take: Take, max_seconds: float) -> Iterator[Stretch]:
    """The annotated part of the take, in as few equal clips as `max_seconds` allows."""
    start, end = take.timeline.events[0].start, take.timeline.duration
    if (count := math.ceil((end - start) / max_seconds)) > MAX_CLIPS:
        raise InputError(f"its {end - start:g} s would make more than {MAX_CLIPS:,} clips")
    for first, last in pairwise(np.linspace(start, end, count + 1).tolist()):
        yield take, first, last


def _example(footage: Footage, take: Take, start: float, end: float, target: Target) -> Example:
    if (unfilmed := footage.unfilmed_seconds(take, start, end)) > MAX_UNFILMED:
        raise InputError(f"{unfilmed:.2f} s of it lies between its events' files")
    return Example(take, start, end, segment_prompt(target, end - start), segment_answer(take, target, start, end))
