"""Train, validation and test sets: by video, with identical content together, and stable as videos are added."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, filterfalse
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, FiniteFloat

from mev_wan.data.annotations.takes import RELEASE_HASH, SOURCE_VIDEO, Take
from mev_wan.data.names import IdFinder, name_keys, plain_hash, search_keys
from mev_wan.errors import InputError
from mev_wan.files.content import hash_text, hash_value
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.timeline import Event, Timeline

Split = Literal["train", "validation", "test"]
Content = Mapping[str, Collection[str]]  # by id: its hashes and other keys. Videos that share a key are copies.
SPLITS: tuple[Split, ...] = get_args(Split)  # from the least held out to the most
FRACTIONS = (0.78, 0.02, 0.20)
CONFIRMED = "confirmed-copy:"  # starts a content key that two videos share because a person said so
_LISTED = "listed-as:"  # starts a key that holds the hash of a withdrawn video's name, to match once it is deleted

logger = logging.getLogger(__name__)


class Splits(BaseModel):
    """The manifest. Content keys are kept so that a later copy joins its original, present or not."""

    format_version: Literal[1] = 1
    seed: int = 0
    fractions: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = FRACTIONS
    videos: dict[str, Split]
    content: dict[str, tuple[str, ...]] = {}
    # These are keyed by the hash of an id, so that the manifest does not name a withdrawn video.
    withdrawn: dict[str, tuple[str, ...]] = {}  # its content keys: copies stay out after the file is deleted
    former: dict[str, Split] = {}  # the split that it was withdrawn from, and returns to
    restored: dict[str, int] = {}  # how often its withdrawal was lifted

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

    def is_withdrawn(self, take_id: str) -> bool:
        return hash_text(take_id) in self.withdrawn

    def held_out(self) -> set[str]:
        return {id for id, split in self.videos.items() if split != "train"}

    def ids_of(self, names: Content) -> dict[str, str]:
        """For each name that is not a video's id, but another way to write it, that id; its hash if it is withdrawn.

        Two of `names` are never one video, nor are two videos whose content is known to differ.
        """
        absent = {id: self.content.get(id, ()) for id in self.videos if id not in names}
        index = defaultdict(set)
        for id in absent:
            for key in name_keys(id):
                index[hash_text(key)].add(id)
        for digest in self.withdrawn.keys() - map(hash_text, names):
            absent[digest] = self.withdrawn[digest]
            for key in (digest, *(key.split(":")[1] for key in absent[digest] if key.startswith(_LISTED))):
                index[key].add(digest)
        found = {}
        for name in (name for name in names if index and name not in self and not self.is_withdrawn(name)):
            own, alike = _facts(names[name]), {id for key in search_keys(name) for id in index.get(hash_text(key), ())}
            copies = [id for id in alike if own & _facts(absent[id])]
            fits = sorted(copies or (id for id in alike if not (own and _facts(absent[id]))))
            if len(fits) == 1 or (fits and self.videos.keys().isdisjoint(fits)):
                found[name] = fits[0]
            elif fits and not copies:
                either = " or ".join(id if id in self else "a withdrawn video" for id in fits[:5])
                raise InputError(f"{name} could be the split's {either}; give its folder and suffix")
        claims = Counter(found.values())
        return {name: id for name, id in found.items() if claims[id] == 1 or id not in self}

    def named_as(self, names: Content) -> "Splits":
        """A copy in which each video goes by the name that it has in `names`."""
        renamed = self.model_copy(deep=True)
        for name, id in self.ids_of(names).items():
            if id in self.videos:
                renamed.videos[name] = renamed.videos.pop(id)
                renamed.content |= {name: renamed.content.pop(id)} if id in self.content else {}
            else:  # the shared key makes them copies, which are restored together
                renamed.withdrawn[id] = renamed.withdrawn[hash_text(name)] = (*self.withdrawn[id], f"{_LISTED}{id}:")
        return renamed

    def for_training(self, known: Content | None = None) -> dict[str, Split]:
        """`videos`, with each in the most held-out split among its copies, and without copies of withdrawn ones."""
        content, withdrawn = self._all_content(known or {})
        videos: dict[str, Split] = {}
        for ids, _ in _copies(content):
            if (placed := [id for id in ids if id in self.videos]) and withdrawn.keys().isdisjoint(ids):
                videos |= dict.fromkeys(placed, max(map(self.of, placed), key=SPLITS.index))
        return videos

    def with_withdrawals_of(self, other: "Splits") -> "Splits":
        """Also withdraws what `other` does, unless this manifest has restored it since."""
        withdrawn = dict(self.withdrawn)
        for digest, keys in other.withdrawn.items():
            if self.restored.get(digest, 0) <= other.restored.get(digest, 0):
                withdrawn[digest] = tuple(sorted({*keys, *withdrawn.get(digest, ())}))
        return self.model_copy(update={"withdrawn": withdrawn})

    def extended(
        self,
        added: Content,
        excluded: Set[str] = frozenset(),
        restored: Set[str] = frozenset(),
        on_unmatched: Callable[[str], object] = logger.warning,
        others: Content | None = None,
    ) -> "Splits":
        """A copy with `added` placed, `excluded` withdrawn and `restored` back. `others` only serve to link copies."""
        content, withdrawn = self._all_content(added, others or {}, names=chain(excluded, restored))
        leaving, returning = (_match(entries, content, on_unmatched) for entries in (excluded, restored))
        for entry, name in leaving.items():
            if name != entry and name in content:
                content[name].add(_LISTED + hash_text(entry))

        to_leave, to_return, draws = set(leaving.values()), set(returning.values()), []
        result = Splits(seed=self.seed, fractions=self.fractions, videos={}, former=self.former, restored=self.restored)
        for ids, keys in _copies(content):
            leaves, returns = (names.intersection([*ids, *keys]) for names in (to_leave, to_return))
            if leaves and returns:
                raise InputError(f"{min(returns)} is to be restored, but it or a copy is on the exclusion list too")
            needs_digests = leaves or withdrawn or self.former  # hashing every id is slow, and seldom needed
            digests = {id: withdrawn.get(id) or hash_text(id) for id in ids if needs_digests}
            settled = {id: self.former[digest] for id, digest in digests.items() if digest in self.former}
            settled |= {id: self.videos[id] for id in ids if id in self.videos}
            if leaves or (withdrawn.keys() & ids and not returns):
                for id in ids:
                    names = name_keys(id) - {id} if id not in withdrawn else set()
                    content[id] |= {f"{_LISTED}{hash_text(name)}:{digests[id][:12]}" for name in names}
                result.withdrawn |= {digests[id]: tuple(sorted(content[id])) for id in ids}
                result.former |= {digests[id]: split for id, split in settled.items()}
                continue
            for id in withdrawn.keys() & ids:
                result.restored[digests[id]] = self.restored.get(digests[id], 0) + 1
                content[id] = {key for key in content[id] if not key.startswith(_LISTED)}
            members = [id for id in ids if id in added or id in self.videos]
            if settled:
                strictest = max(settled.values(), key=SPLITS.index)
                result.videos |= {id: settled.get(id, strictest) for id in members}
            elif members:
                draws.append((draw := _draw(self.seed, min(keys or members)), members))
                train, validation, _ = self.fractions
                result.videos |= dict.fromkeys(members, SPLITS[(draw >= train) + (draw >= train + validation)])
        if draws and self.fractions[0] and "train" not in result.videos.values():  # even a tiny dataset trains
            result.videos |= dict.fromkeys(min(draws)[1], SPLITS[0])

        result.videos, result.withdrawn = dict(sorted(result.videos.items())), dict(sorted(result.withdrawn.items()))
        result.content = {id: tuple(sorted(content[id])) for id in result.videos if content[id]}
        return result

    def save(self, path: Path) -> None:
        """Videos keep the ids that they have in the file. An unchanged file is not written, so it may be read-only."""
        stored = read_stored(path, Splits) if path.exists() else None
        splits = self.named_as({id: stored.content.get(id, ()) for id in stored.videos}) if stored else self
        if stored is None or stored.model_dump() != splits.model_dump():
            write_stored(path, splits)

    def _all_content(self, *more: Content, names: Iterable[str] = ()) -> tuple[dict[str, set[str]], dict[str, str]]:
        """Every video's keys, and the hash of each withdrawn id. An id that is not known goes by its hash."""
        content: dict[str, set[str]] = {id: set(self.content.get(id, ())) for id in self.videos}
        for id, keys in chain.from_iterable(known.items() for known in more):
            content.setdefault(id, set()).update(keys)
        ids = {hash_text(id): id for id in chain(content, names)} if self.withdrawn else {}
        withdrawn = {ids.get(digest, digest): digest for digest in self.withdrawn}
        for id, digest in withdrawn.items():
            content.setdefault(id, set()).update(self.withdrawn[digest])
        return content, withdrawn


def update_splits(
    path: str | Path,
    takes: Iterable[Take],
    content_hashes: Mapping[str, str] | None = None,
    excluded: Set[str] = frozenset(),
    fractions: Sequence[float] | None = None,
    seed: int | None = None,
    *,
    restored: Set[str] = frozenset(),
    on_unmatched: Callable[[str], object] = logger.warning,
) -> Splits:
    """Add new videos to the manifest at `path`, withdraw the excluded and their copies until restored, and save it.

    `fractions` (train, validation, test) and `seed` apply to new videos. They default to the manifest's own.
    `on_unmatched` gets a message for each entry of the two lists that names no video, or several.
    Test `take.id in splits` before `splits.of(take.id)`.
    """
    path = Path(path)
    earlier = read_stored(path, Splits) if path.exists() else Splits(videos={})
    shares = split_shares(earlier.fractions if fractions is None else fractions)
    seed = earlier.seed if seed is None else seed
    if earlier.videos and (shares, seed) != (earlier.fractions, earlier.seed):
        logger.warning("%s was made with other fractions or another seed; the videos in it keep their splits", path)
    earlier.fractions, earlier.seed = shares, seed
    content = content_of(takes, content_hashes or {})
    splits = earlier.named_as(content).extended(content, excluded, restored, on_unmatched)
    for ids, _ in _copies(splits.content):
        if len({splits.videos[id] for id in ids}) > 1:
            listing = ", ".join(f"{id} ({splits.videos[id]})" for id in ids)
            hint = "none of them is trained on, and `mev-wan dataset audit` can join them"
            logger.warning("%s: identical videos were put in different splits earlier: %s; %s", path, listing, hint)
    splits.save(path)
    return splits


def join_copies(
    path: str | Path, confirmed: Iterable[tuple[str, str]], rejected: Iterable[tuple[str, str]] = ()
) -> tuple[Splits, dict[str, Split]]:
    """Record each confirmed pair as copies, and save the manifest. Also returns the moved videos' old splits.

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
                change(keys[id], CONFIRMED + hash_value(sorted(pair))[:16])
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


def _facts(keys: Iterable[str]) -> set[str]:
    """The content keys that say what a video holds."""
    return {key for key in keys if not key.startswith((CONFIRMED, _LISTED))}


def content_of(takes: Iterable[Take], hashes: Mapping[str, str]) -> dict[str, set[str]]:
    """Each take's content keys: its footage's hash, if it is given, and what its annotations state."""
    content: dict[str, set[str]] = {}
    for take in takes:
        stated = take.fields.get(RELEASE_HASH) or (take.metadata or {}).get(RELEASE_HASH)
        keys = (hashes.get(take.id), stated, take.fields.get(SOURCE_VIDEO))
        own = content.setdefault(take.id, set())
        own.update(plain_hash(key.strip()) for key in keys if isinstance(key, str) and key.strip())
    return content


def unannotated(ids: Set[str], takes: Iterable[Take]) -> list[Take]:
    """Placeholder takes for the ids that no take has, so that their files can be hashed and their copies found."""
    timeline = Timeline("", [Event("not annotated", 0, 1)])
    return [Take(id, timeline) for id in sorted(ids - {take.id for take in takes})]


def refuse_unmatched(faults: Sequence[str]) -> None:
    """Fail with the messages that `on_unmatched` collected: a misspelt entry would leave its video in training."""
    if faults:
        more = f"; and {len(faults) - 5:,} more" if faults[5:] else ""
        raise InputError(
            f"{'; '.join(faults[:5])}{more}. Correct the list, or remove what is not in this dataset; "
            "its other entries have been applied"
        )


def _match(entries: Set[str], content: Content, on_unmatched: Callable[[str], object]) -> dict[str, str]:
    """For each entry, the id or content key that it means."""
    if not entries:
        return {}
    names, finder, matched = set(content).union(*content.values()), IdFinder(content), {}
    for entry in sorted(entries):
        exact, listed = {entry, plain_hash(entry)} & names, {_LISTED + hash_text(entry)} & names
        if len(found := sorted(exact) or finder.find(entry) or sorted(listed)) == 1:
            matched[entry] = found[0]
        elif found:
            on_unmatched(f"{entry} could be {found[0]} or {found[1]}")
        else:
            on_unmatched(f"{entry} matches no id (such as {next(iter(content), 'v.mp4')}) and no hashed video")
    return matched


def _copies(content: Content) -> Iterator[tuple[list[str], set[str]]]:
    """The ids and keys of each set of videos that shared keys join, directly or through others."""
    holders = defaultdict(list)
    for id, own in content.items():
        for key in own:
            holders[key].append(id)
    seen: set[str] = set()
    for first in filterfalse(seen.__contains__, content):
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
    return int(hash_text(f"{seed}:{key}")[:12], 16) / 2**48
