"""Train, validation and test sets: by video, with identical content together, and stable as videos are added."""

import hashlib
import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, FiniteFloat

from mev_wan.data.collector import collector_paused
from mev_wan.data.exclusions import plain_hash
from mev_wan.data.takes import Take
from mev_wan.errors import InputError
from mev_wan.stored import read_stored, write_stored

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
FRACTIONS = (0.78, 0.02, 0.20)
RELEASE_HASH = "raw_720p_sha256"
SOURCE_VIDEO = "source_video"  # where several takes describe one video
CONFIRMED = "confirmed-copy:"  # starts a content key that two videos share because a person said so

logger = logging.getLogger(__name__)


class Splits(BaseModel):
    """The manifest. Content keys are kept so that a later copy joins its original, present or not."""

    format_version: Literal[1] = 1
    seed: int = 0
    fractions: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = FRACTIONS
    videos: dict[str, Split]
    content: dict[str, tuple[str, ...]] = {}
    withdrawn: dict[str, tuple[str, ...]] = {}  # by a digest of the id: copies stay out after the file is deleted

    def __contains__(self, take_id: str) -> bool:
        """False for an excluded video, and for a copy of one."""
        return take_id in self.videos

    def of(self, take_id: str) -> Split:
        if take_id not in self.videos:
            raise InputError(f"take {take_id} is in no split: it is excluded, or a copy of an excluded video")
        return self.videos[take_id]

    def counts(self) -> dict[Split, int]:
        counts = Counter(self.videos.values())
        return {split: counts[split] for split in SPLITS}


@collector_paused()
def update_splits(
    path: str | Path,
    takes: Iterable[Take],
    content_hashes: Mapping[str, str] | None = None,
    excluded: Set[str] = frozenset(),
    fractions: Sequence[float] | None = None,
    seed: int | None = None,
) -> Splits:
    """Add new videos to the manifest at `path`, drop the excluded and their copies, and save it.

    `fractions` (train, validation, test) and `seed` apply to new videos. They default to the manifest's own.
    Test `take.id in splits` before `splits.of(take.id)`.
    """
    path = Path(path)
    earlier = read_stored(path, Splits) if path.exists() else Splits(videos={})
    shares = split_shares(earlier.fractions if fractions is None else fractions)
    seed = earlier.seed if seed is None else seed
    if earlier.videos and (shares, seed) != (earlier.fractions, earlier.seed):
        logger.warning("%s was made with other fractions or another seed; the videos in it keep their splits", path)

    content = {id: earlier.content.get(id, ()) for id in earlier.videos}
    for take in takes:
        keys = _content_keys(take, (content_hashes or {}).get(take.id))
        content[take.id] = tuple(sorted({*keys, *content.get(take.id, ())}))

    withdrawn = dict(earlier.withdrawn)
    for id in {*content, *excluded} if withdrawn else ():
        if remembered := withdrawn.pop(_digest(id), None):
            content[id] = tuple(sorted({*remembered, *content.get(id, ())}))

    videos: dict[str, Split] = {}
    drawn = []
    for ids, keys in _copies(content):
        if not (excluded.isdisjoint(ids) and excluded.isdisjoint(keys)):
            withdrawn |= {_digest(id): content[id] for id in ids if content[id]}
            continue
        if settled := {id: earlier.videos[id] for id in ids if id in earlier.videos}:
            if len(set(settled.values())) > 1:
                listing = ", ".join(f"{id} ({split})" for id, split in settled.items())
                hint = "`mev-wan dataset audit` can join them"
                logger.warning("%s: identical videos were put in different splits earlier: %s; %s", path, listing, hint)
            videos |= dict.fromkeys(ids, max(settled.values(), key=SPLITS.index)) | settled
        else:
            draw = _draw(seed, min(keys or ids))
            drawn.append((draw, ids))
            videos.update(dict.fromkeys(ids, SPLITS[(draw >= shares[0]) + (draw >= shares[0] + shares[1])]))
    if drawn and shares[0] and "train" not in videos.values():  # a handful of videos must still train
        videos.update(dict.fromkeys(min(drawn)[1], SPLITS[0]))

    order = sorted(videos)
    splits = Splits.model_construct(
        seed=seed,
        fractions=shares,
        videos={id: videos[id] for id in order},
        content={id: content[id] for id in order if content[id]},
        withdrawn=dict(sorted(withdrawn.items())),
    )
    if splits != earlier or not path.exists():
        write_stored(path, splits)
    return splits


def join_copies(
    path: str | Path, confirmed: Iterable[tuple[str, str]], rejected: Iterable[tuple[str, str]] = ()
) -> tuple[Splits, dict[str, Split]]:
    """Make each confirmed pair of videos copies, for good, and save the manifest. Also gives who moved, and from where.

    The pair and all its other copies take the earliest split among them: a model may have trained on one already.
    A rejected pair loses the link that an earlier call made, and stays where it is.
    """
    path = Path(path)
    earlier = read_stored(path, Splits)
    keys = {id: set(earlier.content.get(id, ())) for id in earlier.videos}
    for pairs, change in ((rejected, set[str].discard), (confirmed, set[str].add)):
        for pair in pairs:
            for id in pair:
                earlier.of(id)
                change(keys[id], CONFIRMED + _digest(json.dumps(sorted(pair)))[:16])
    content = {id: tuple(sorted(own)) for id, own in keys.items() if own}
    videos = dict(earlier.videos)
    for ids, shared in _copies(content):
        if any(key.startswith(CONFIRMED) for key in shared):
            videos |= dict.fromkeys(ids, min((videos[id] for id in ids), key=SPLITS.index))
    splits = earlier.model_copy(update={"videos": videos, "content": content})
    if splits != earlier:
        write_stored(path, splits)
    return splits, {id: split for id, split in earlier.videos.items() if videos[id] != split}


def split_shares(fractions: Sequence[float]) -> tuple[float, float, float]:
    total = sum(fractions)
    if len(fractions) != 3 or min(fractions) < 0 or not (math.isclose(total, 1) or math.isclose(total, 100)):
        raise InputError(f"fractions must be train, validation and test, adding up to 1 or 100, not {list(fractions)}")
    train, validation, test = (round(fraction / total, 12) for fraction in fractions)
    return train, validation, test


def _content_keys(take: Take, given: str | None) -> set[str]:
    stated = take.fields.get(RELEASE_HASH) or (take.metadata or {}).get(RELEASE_HASH)
    keys = (given, stated, take.fields.get(SOURCE_VIDEO))
    return {plain_hash(key.strip()) for key in keys if isinstance(key, str) and key.strip()}


def _copies(content: Mapping[str, tuple[str, ...]]) -> Iterator[tuple[list[str], set[str]]]:
    """The ids and keys of each set of videos that shared keys join, directly or through others."""
    holders = defaultdict(list)
    for id, own in content.items():
        for key in own:
            holders[key].append(id)
    seen = set()
    for first in content:
        if first in seen:
            continue
        seen.add(first)
        ids, keys = [first], set()
        for id in ids:  # grows as copies are found
            for key in content[id]:
                keys.add(key)
                found = [other for other in holders.pop(key, ()) if other not in seen]
                seen.update(found)
                ids += found
        yield ids, keys


def _draw(seed: int, key: str) -> float:
    """Uniform in [0, 1), and independent of which other videos there are."""
    return int(_digest(f"{seed}:{key}")[:12], 16) / 2**48


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
