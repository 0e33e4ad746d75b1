"""The protocol's prompts: seeded draws from a test split."""

import hashlib
from collections.abc import Iterable, Sequence

from mev_wan.data.annotations.takes import Take
from mev_wan.errors import InputError
from mev_wan.evaluation.protocol.records import Record
from mev_wan.evaluation.protocol.scoring import MAX_EVENTS

VARIANT_ID, VARIANT_NAME = 5, "structured_global_middle_plus_events"  # the one variant that MEV's authors publish


def draw_records(
    takes: Iterable[Take], seeds: Sequence[int] = range(5), count: int = 128, min_events: int = 2, max_events: int = 5
) -> list[Record]:
    """For each seed, `count` different videos, and from each a run of events of random length and position.

    Draws are independent, so one record may be in several, and lists their seeds. The order of `takes` changes nothing.
    """
    if not 2 <= min_events <= max_events <= MAX_EVENTS:
        raise InputError(f"a prompt holds from 2 to {MAX_EVENTS} events, so not from {min_events} to {max_events}")
    if count < 1 or not seeds or not all(0 <= seed < 2**64 for seed in seeds):
        raise InputError("there must be a draw and a prompt at least, and seeds lie between 0 and 2⁶⁴ − 1")
    usable = [take for take in takes if len(take.timeline.events) >= min_events]
    if len(usable) < count:
        raise InputError(
            f"a draw of {count:,} needs as many videos of {min_events} events or more, not {len(usable):,}"
        )
    records: dict[str, Record] = {}
    for seed in dict.fromkeys(seeds):
        for take in sorted(usable, key=lambda take: _random(seed, "video", take.id))[:count]:
            events = len(take.timeline.events)
            size = min_events + _random(seed, "size", take.id) % (min(max_events, events) - min_events + 1)
            record = record_of(take, _random(seed, "place", take.id) % (events - size + 1), size)
            records.setdefault(record.key, record).seeds.append(seed)
    return list(records.values())


def record_of(take: Take, first: int = 0, size: int | None = None) -> Record:
    """The record of `size` events from index `first` on. A take with no middle caption gives its shortest."""
    chosen = slice(first, None if size is None else first + size)
    captions = [event.caption for event in take.timeline.events[chosen]]
    ids = _event_ids(take)[chosen]
    length = "middle" if "middle" in take.prompts else next(iter(take.prompts))
    blocks = [f"[global]\n{take.prompts[length]}", *(f"[event{n}]\n{text}" for n, text in enumerate(captions, 1))]
    return Record(
        uuid=take.id,
        event_range=f"e{ids[0]}-e{ids[-1]}",
        prompt_variant_id=VARIANT_ID,
        prompt_variant_name=VARIANT_NAME,
        global_caption_type=length,
        structured=True,
        prompt="\n\n".join(blocks),
        global_caption=take.prompts[length],
        event_captions=captions,
        event_ids=ids,
    )


def _event_ids(take: Take) -> list[int]:
    """The annotations' own ids if they are distinct numbers, or else 1, 2, 3 and so on."""
    given = [entry.event_id or "" for entry in take.records]
    ids = [int(text) for text in given if text.isdecimal() and len(text) < 10 and text == str(int(text))]
    count = len(take.timeline.events)
    return ids if len(set(ids)) == count else list(range(1, count + 1))


def _random(seed: int, purpose: str, uuid: str) -> int:
    """From a hash, since no library promises the same random numbers from one version to the next."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{purpose}:{uuid}".encode()).digest()[:8])
