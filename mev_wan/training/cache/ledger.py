"""What a cache remembers across runs: its split, and each video's tensors, so that a withdrawal can delete them."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mev_wan.data import Splits
from mev_wan.files.stored import read_stored
from mev_wan.training.cache.manifest import MANIFEST, Sample, read_manifest, tensor_path, write_record

LEDGER = "ledger.json"


class Ledger(BaseModel):
    format_version: Literal[1] = 1
    takes: dict[str, dict[str, list[str]]] = {}  # take id → content hash → keys
    splits: Splits | None = None  # as the latest `prepare` saw them
    split_paths: list[str] = []  # the split manifest's path: relative to the cache, in case both move, and absolute
    real_speed: bool = False  # how the latest `prepare` made its groups, which the next one keeps to

    def hashes_of(self, samples: Iterable[Sample]) -> dict[str, set[str]]:
        """By take id, the footage that these samples were made from."""
        latents = {sample.take: sample.latents for sample in samples}
        return {
            take: {content for content, keys in self.takes.get(take, {}).items() if key in keys}
            for take, key in latents.items()
        }


def read(cache: Path) -> Ledger:
    return read_stored(cache / LEDGER, Ledger) if (cache / LEDGER).exists() else Ledger()


def has_paper_groups(cache: Path) -> bool:
    return (cache / LEDGER).exists() and not read(cache).real_speed


def record(cache: Path, keys: Iterable[tuple[str, str, set[str]]]) -> None:
    """Add keys, each set after its take's id and content hash. Call it before encoding, in case the run is killed."""
    ledger = read(cache)
    for take, content, more in keys:
        versions = ledger.takes.setdefault(take, {})
        versions[content] = sorted(more.union(versions.get(content, [])))
    write_record(cache / LEDGER, ledger)


def withdraw(cache: Path, excluded: Collection[str]) -> None:
    """Remove the videos with these ids or content hashes. A kill at any point leaves work that a rerun completes."""
    ledger = read(cache)
    takes, to_delete = set(), set[str]()
    for take, versions in ledger.takes.items():
        for content, keys in versions.items():
            if keys and (take in excluded or content in excluded):
                takes.add(take)
                to_delete.update(keys)
                versions[content] = []  # the hash stays, to recognise later copies
    if not takes:
        return
    if (cache / MANIFEST).exists():
        manifest = read_manifest(cache)
        manifest.samples = [sample for sample in manifest.samples if sample.take not in takes]
        if manifest.samples:
            write_record(cache / MANIFEST, manifest)
        else:
            (cache / MANIFEST).unlink()
    for key in to_delete.difference(*(keys for versions in ledger.takes.values() for keys in versions.values())):
        tensor_path(cache, key).unlink(missing_ok=True)
    write_record(cache / LEDGER, ledger)
