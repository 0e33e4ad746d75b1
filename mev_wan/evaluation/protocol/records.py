"""Prompt records in the official layout: the names of their videos, their files, and seeded draws from a test split."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import unquote

from pydantic import BaseModel, Field, model_validator

from mev_wan.data.annotations.takes import Take
from mev_wan.errors import InputError, checked, located
from mev_wan.evaluation.protocol.documents import document_text, read_document, validated
from mev_wan.evaluation.protocol.scoring import MAX_EVENTS
from mev_wan.files.atomic import write_text
from mev_wan.files.content import hash_text

SUFFIX = ".mev_eval.json"
EVENT_RANGE = r"e\d{1,9}-e\d{1,9}"
Seed = Annotated[int, Field(ge=0, lt=2**64)]
VariantId = Annotated[int, Field(ge=0, lt=10**9)]

Text = Annotated[str, Field(min_length=1)]
MAX_STEM_BYTES = 255 - len(SUFFIX)

PROMPT_FIELDS = {"global_caption", "event_captions", "event_ids"}  # two records with one key must agree on these
_NAME = re.compile(rf"(.+?)_({EVENT_RANGE})_v(\d{{1,9}})_(.*)_seed(\d{{1,20}})")
_UNSAFE = re.compile(r"^\.|[^\w.-]")
VARIANT_ID, VARIANT_NAME = 5, "structured_global_middle_plus_events"  # the one variant that MEV's authors publish


class Identity(NamedTuple):
    """What a video's official name says: its record and its seed, under the official keys."""

    uuid: str
    event_range: str
    prompt_variant_id: int
    prompt_variant_name: str
    seed: int

    @classmethod
    def from_stem(cls, stem: str) -> "Identity | None":
        if not (match := _NAME.fullmatch(stem)):
            return None
        return cls(unquote(match[1]), match[2], int(match[3]), unquote(match[4]), int(match[5]))

    @property
    def stem(self) -> str:
        """Percent-encoded, so that no id makes a path or a hidden file. MEV's own ids are unchanged."""
        variant = f"v{self.prompt_variant_id:02d}_{self.prompt_variant_name}"
        name = f"{self.uuid}_{self.event_range}_{variant}_seed{self.seed:04d}"
        return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)


def prompt_key(uuid: str, event_range: str, variant_id: int) -> str:
    """Names a prompt across seeds and methods. It is the official record's id."""
    return f"{uuid}_{event_range}_v{variant_id}"


class Record(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    id: str = ""
    uuid: Text
    event_count: int = 0
    event_range: str = ""
    prompt_variant_id: VariantId
    prompt_variant_name: str = ""
    global_caption_type: str | None = None
    structured: bool | None = None
    prompt: str = ""
    global_caption: str = ""
    event_captions: list[Text] = Field(min_length=1, max_length=MAX_EVENTS)
    event_ids: list[int] = []

    format_version: Literal[1] = 1
    seeds: list[Seed] = []  # our key: the draws that hold this record. Each gets one video, made with that seed
    source_hashes: list[str] = []  # our key: the source video's hashes, to find it in an adapter's training set

    @model_validator(mode="after")
    def _complete(self) -> Self:
        count = len(self.event_captions)
        self.event_range = self.event_range or f"e1-e{count}"
        if not (span := re.fullmatch(EVENT_RANGE, self.event_range)):
            raise ValueError(f"event_range must be written like e1-e4, not {self.event_range[:40]!r}")
        first = int(span[0][1:].partition("-")[0])
        self.event_ids = self.event_ids or list(range(first, first + count))
        self.event_count = self.event_count or count
        if not self.event_count == len(self.event_ids) == count:
            raise ValueError(f"has event_count {self.event_count}, {len(self.event_ids)} ids and {count} captions")
        if len(self.identity(max(self.seeds, default=0)).stem.encode()) > MAX_STEM_BYTES:
            raise ValueError(f"its uuid and variant make a file name of over {MAX_STEM_BYTES} bytes")
        self.id = self.id or self.key
        return self

    @property
    def key(self) -> str:
        return prompt_key(self.uuid, self.event_range, self.prompt_variant_id)

    def identity(self, seed: int) -> Identity:
        return Identity(self.uuid, self.event_range, self.prompt_variant_id, self.prompt_variant_name, seed)


def read_records(path: str | Path) -> list[Record]:
    """A record that is repeated, as when draws are joined, counts once."""
    records: dict[str, Record] = {}
    with located(path):
        entries = read_document(Path(path))
        if not isinstance(entries, list) or not entries:
            raise InputError("expected a list of prompt records")
        for number, entry in enumerate(entries, 1):
            with located(f"record {number}"):
                record = validated(Record, entry)
                if (first := records.setdefault(record.key, record)) is not record:
                    if first.model_dump(include=PROMPT_FIELDS) != record.model_dump(include=PROMPT_FIELDS):
                        raise InputError(f"is {record.key} again, with other captions or events")
                    first.seeds = list(dict.fromkeys(first.seeds + record.seeds))
    return list(records.values())


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    write_text(Path(path), records_text(records))


def records_text(records: Iterable[Record]) -> str:
    entries = [record.model_dump(exclude=None if record.source_hashes else {"source_hashes"}) for record in records]
    return document_text(entries)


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
        raise InputError(f"a draw of {count:,} needs as many videos of {min_events}+ events, not {len(usable):,}")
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
    fields = {
        "uuid": take.id,
        "event_range": f"e{ids[0]}-e{ids[-1]}",
        "prompt_variant_id": VARIANT_ID,
        "prompt_variant_name": VARIANT_NAME,
        "global_caption_type": length,
        "structured": True,
        "prompt": "\n\n".join(blocks),
        "global_caption": take.prompts[length],
        "event_captions": captions,
        "event_ids": ids,
    }
    with located(f"video {take.id}"):
        return checked(Record, fields)


def _event_ids(take: Take) -> list[int]:
    """The annotations' own ids if they are distinct numbers, or else 1, 2, 3 and so on."""
    given = [entry.event_id or "" for entry in take.records]
    ids = [int(text) for text in given if text.isdecimal() and len(text) < 10 and text == str(int(text))]
    count = len(take.timeline.events)
    return ids if len(set(ids)) == count else list(range(1, count + 1))


def _random(seed: int, purpose: str, uuid: str) -> int:
    """From a hash, since no library promises the same random numbers from one version to the next."""
    return int(hash_text(f"{seed}:{purpose}:{uuid}")[:16], 16)
