"""A recipe's annotations and videos, as training and validation examples. Imports no torch."""

import hashlib
from dataclasses import dataclass

from mev_wan.annotation.finetune.examples import Example, make_examples
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.data import Footage, Skipped, Splits, read_annotations
from mev_wan.errors import InputError
from mev_wan.stored import read_stored


@dataclass(frozen=True)
class Corpus:
    footage: Footage
    training: list[Example]
    validation: list[Example]
    skipped: list[Skipped]

    def fingerprint(self) -> str:
        facts = [(e.take.id, e.start, e.end, e.prompt, e.answer.model_dump_json()) for e in self.training]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def read_corpus(recipe: SegmenterRecipe) -> Corpus:
    """With a split manifest, test takes are never used. With none, every take trains."""
    skipped: list[Skipped] = []
    takes = read_annotations(recipe.annotations, skipped.append, time_unit=recipe.time_unit, uncaptioned=True)
    footage = Footage(recipe.videos)
    splits = read_stored(recipe.split, Splits).videos if recipe.split else {take.id: "train" for take in takes}
    skipped += [Skipped(f"take {take.id}", f"not in {recipe.split}") for take in takes if take.id not in splits]

    def examples(split: str) -> list[Example]:
        made, left_out = make_examples([take for take in takes if splits.get(take.id) == split], footage, recipe)
        skipped.extend(left_out)
        return made

    if not (training := examples("train")):
        cause = f"The first fault: {skipped[0]}" if skipped else f"{recipe.split} puts no take in the train split"
        raise InputError(f"{recipe.annotations}: nothing to train on. {cause}")
    return Corpus(footage, training, examples("validation"), skipped)
