"""Keeping held-out and withdrawn videos out of a cache, and out of the runs that train on it.

The split manifest decides. The ledger has its path and a copy, so later runs need not be told again.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mev_wan.data import Splits, Take
from mev_wan.data.names import name_keys
from mev_wan.data.splits import CONFIRMED, FRACTIONS, Split, content_of, refuse_unmatched, unannotated
from mev_wan.errors import InputError
from mev_wan.files.content import hash_text
from mev_wan.files.stored import read_stored
from mev_wan.training.cache import ledger
from mev_wan.training.cache.manifest import MANIFEST, Sample, read_manifest, write_record
from mev_wan.training.cache.plan import Plan

ALL_TRAIN = (1.0, 0.0, 0.0)  # the fractions of a cache with no split
IN_TEST = "it is in the test split"
COPY_IN_TEST = "a copy of it is in the test split"
WITHDRAWN = "it, or a copy of it, has been on an exclusion list; `restore` brings it back"
UNPLACED = "the cache has a split whose manifest is not at hand, and this video is new to it; pass `split`"

logger = logging.getLogger(__name__)


class CacheSplit:
    """A cache's current split: from the `named` manifest, else the one it last used, else the ledger's copy."""

    def __init__(self, cache: Path, named: Path | None = None) -> None:
        self.cache, self.ledger = cache, ledger.read(cache)
        self.remembered = self.ledger.splits or _recover(cache, self.ledger)
        last = next((path for name in self.ledger.split_paths if (path := cache / name).exists()), None)
        had_split = bool(self.ledger.split_paths) or self.remembered.fractions != ALL_TRAIN
        self.path, self.is_split, self.splits = named or last, had_split or named is not None, self.remembered
        if named and not had_split:
            self.splits = Splits(videos={}).with_withdrawals_of(self.splits)
        for path in filter(Path.exists, filter(None, (last, named))):
            self.splits = read_stored(path, Splits).with_withdrawals_of(self.splits)

    def takes_to_hash(self, plan: Plan) -> list[Take]:
        """If any video is held out or withdrawn, every take is hashed, since its copy may have any name."""
        if not (self.is_split or self.splits.withdrawn or plan.excluded):
            return [take for take, _ in plan.takes]
        return plan.annotated + unannotated(self.splits.held_out() | plan.excluded, plan.annotated)

    def update(self, plan: Plan, hashes: Mapping[str, str]) -> tuple[dict[str, Split], dict[str, str]]:
        """Place and withdraw the plan's videos. Gives each take's split, and the reason for each that is kept out."""
        earlier = self.splits.named_as(added := content_of(plan.annotated, hashes))
        if not self.is_split:  # without a split, a replaced file does not inherit the old file's hashes
            earlier = earlier.model_copy(update={"content": earlier.content | dict.fromkeys(hashes, ())})
        unmatched: list[str] = []
        others = self._other_content(plan, hashes)
        splits = earlier.extended(added, plan.excluded, plan.restored, unmatched.append, others)
        if self.path:
            splits.save(self.path)
            absolute = self.path.parent.resolve() / self.path.name
            self.ledger.split_paths = [str(absolute)]
            with suppress(ValueError):  # Windows has no relative path to another drive
                self.ledger.split_paths.insert(0, os.path.relpath(absolute, self.cache.resolve()))
        elif self.is_split:  # the manifest is gone, and might place new videos otherwise, so leave them out
            known = earlier.videos.keys() | {id for id in splits.videos if hash_text(id) in earlier.former}
            splits.videos = {id: split for id, split in splits.videos.items() if id in known}
        self.ledger.splits, self.ledger.real_speed = splits, plan.real_speed
        write_record(self.cache / ledger.LEDGER, self.ledger)
        ledger.withdraw(self.cache, {*filter(splits.is_withdrawn, self.ledger.takes)}.union(*splits.withdrawn.values()))
        refuse_unmatched(unmatched)

        placed, reasons = splits.for_training(added), {}
        for id in added:
            if id not in placed:
                reasons[id] = WITHDRAWN if splits.is_withdrawn(id) else UNPLACED
            elif placed[id] == "test":
                reasons[id] = IN_TEST if splits.of(id) == "test" else COPY_IN_TEST
        return placed, reasons

    def usable(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples, less those whose video has been withdrawn or put in another split since they were cached."""
        if self.ledger.split_paths and not self.path:
            logger.warning("%s is gone, so the split is as `mev-wan prepare` last saw it", self.ledger.split_paths[-1])
        self.splits = self.splits.named_as(content := self._content(samples))
        placed = self.splits.for_training(content)
        kept = [s for s in samples if s.take in placed and (placed[s.take] == s.split or not self.is_split)]
        if stale := {sample.take for sample in samples} - {sample.take for sample in kept}:
            message = (
                f"{self.cache}: {len(stale):,} of its videos, such as {min(stale)}, have been withdrawn or put in "
                "another split, and are not used; run `mev-wan prepare` again to bring the cache up to date"
            )
            if not kept:
                raise InputError(message)
            logger.warning("%s", message)
        return kept

    def names_of(self, samples: Sequence[Sample]) -> set[str]:
        """The names and every known content key of these samples' videos."""
        content, takes = self._content(samples), {sample.take for sample in samples}
        keys = {key for take in takes for key in (*content[take], *self.splits.content.get(take, ()))}
        return {key for key in keys if not key.startswith(CONFIRMED)}.union(*map(name_keys, takes))

    def _content(self, samples: Sequence[Sample]) -> dict[str, set[str]]:
        content = {id: set(keys) for id, keys in self.remembered.content.items()}
        for id, hashes in self.ledger.hashes_of(samples).items():
            content.setdefault(id, set()).update(hashes)
        return content

    def _other_content(self, plan: Plan, hashes: Mapping[str, str]) -> dict[str, set[str]]:
        """Content hashes beyond those of the annotated files: of deleted videos, and of earlier versions of a file."""
        others = {id: set(keys) for id, keys in self.remembered.content.items() if id not in hashes}
        for id, versions in self.ledger.takes.items():
            if id not in hashes or id in plan.excluded:
                others.setdefault(id, set()).update(versions)
            others |= {content: {content} for content in versions if content in plan.excluded}
        # An excluded name may find one event's file. That withdraws no take, so it must not count as a match.
        annotated = {hashes.get(take.id) for take in plan.annotated}
        for id, content in hashes.items():
            if content in annotated or id in self.splits:
                others.setdefault(id, set()).add(content)
        return others


def _recover(cache: Path, record: ledger.Ledger) -> Splits:
    """The split of a cache whose ledger has no copy, from its samples and its reasons for leaving videos out."""
    splits = Splits(videos={}, fractions=ALL_TRAIN)
    for id, versions in record.takes.items():
        if emptied := tuple(content for content, keys in versions.items() if not keys):
            splits.withdrawn[hash_text(emptied[0] if any(versions.values()) else id)] = emptied
    if (cache / MANIFEST).exists():
        manifest = read_manifest(cache)
        splits.videos = {sample.take: sample.split for sample in manifest.samples}
        splits.content = {id: tuple(hashes) for id, hashes in record.hashes_of(manifest.samples).items()}
        for place, reason in manifest.skipped:
            if reason in (IN_TEST, COPY_IN_TEST):
                splits.videos[place.removeprefix("take ")] = "test"
            elif reason.startswith("it, or a copy of it,"):
                splits.withdrawn.setdefault(hash_text(place.removeprefix("take ")), ())
    return splits.model_copy(update={"fractions": FRACTIONS}) if splits.held_out() else splits
