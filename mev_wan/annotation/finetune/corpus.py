"""A recipe's annotations and videos, as training and validation examples. Imports no torch."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mev_wan.annotation.finetune.examples import Example, make_examples
from mev_wan.annotation.finetune.recipe import SegmenterRecipe
from mev_wan.data import Footage, Skipped, Splits, Take, read_annotations
from mev_wan.data.splits import Split, content_of, unannotated
from mev_wan.errors import InputError
from mev_wan.files.content import hash_text
from mev_wan.files.stored import read_stored
from mev_wan.progress import track


@dataclass(frozen=True)
class Corpus:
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

    def examples(split: str) -> list[Example]:
        made, left_out = make_examples([take for take in takes if splits.get(take.id) == split], footage, recipe)
        skipped.extend(left_out)
        return made

    if not (training := examples("train")):
        cause = f"The first fault: {skipped[0]}" if skipped else f"{recipe.split} puts no take in the train split"
        raise InputError(f"{recipe.annotations}: nothing to train on. {cause}")
    return Corpus(footage, training, examples("validation"), skipped)


def _splits(path: Path, takes: list[Take], footage: Footage, skipped: list[Skipped]) -> dict[str, Split]:
    """The footage is hashed, as the manifest may not know which videos are copies."""
    manifest, hashes = read_stored(path, Splits), {}
    videos = takes + unannotated(manifest.held_out(), takes)
    for take in track(videos, "Hashing videos"):
        with suppress(InputError):  # a training take's fault is listed with its examples
            hashes[take.id] = footage.fingerprint(take)
    manifest = manifest.named_as(content_of(takes, hashes))
    splits = manifest.for_training(content_of(videos, hashes))
    for take in takes:
        if take.id not in manifest:
            skipped.append(Skipped(f"take {take.id}", f"not in {path}"))
        elif splits.get(take.id) != manifest.of(take.id):
            skipped.append(Skipped(f"take {take.id}", "a copy of it is held out or withdrawn"))
    return splits
