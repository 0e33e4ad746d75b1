"""A take's labels one at a time, each with its maker. A model never replaces a person's label."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.annotation.answer_sheets import plain_text, short_digest
from mev_wan.annotation.captioning.questions import EventLabels, VideoLabels
from mev_wan.annotation.marks import (
    CONFIRMED,
    MODEL,
    PERSON,
    Span,
    labelled_event,
    makers,
    spans_of,
    with_global_labels,
)
from mev_wan.annotation.stage import read_earlier
from mev_wan.data import Take
from mev_wan.data.annotations.labels import CAMERA, camera_name
from mev_wan.data.annotations.takes import UNCAPTIONED
from mev_wan.errors import InputError

MODEL_VALUES = "model_values"  # a hash of each value as the model gave it, to detect a person's edits

Fields = Mapping[str, Any]


class Label(NamedTuple):
    """An event is known by its span, so a label outlives the renumbering of events but not a change of times."""

    span: Span | None  # None for the whole video
    field: str
    value: Any  # None where it is missing
    maker: str  # empty if it came with the user's file
    twin: int = 0  # how many earlier events have the same span

    @property
    def is_replaceable(self) -> bool:
        """Whether a model may write it."""
        return self.value is None or self.maker.startswith(MODEL)

    @property
    def is_flag(self) -> bool:
        return self.span is not None and EventLabels.model_fields[self.field].annotation is bool

    @property
    def place(self) -> tuple[Span | None, int, str]:
        return self.span, self.twin, self.field


def label_groups(take: Take) -> Iterator[list[Label]]:
    """The whole video's labels, and then each event's."""
    given = take.fields.get("global_prompt")
    values = given if isinstance(given, dict) else {"short_caption": take.timeline.prompt}
    yield [Label(None, *label) for label in _marked_values(VideoLabels.model_fields, values, take.fields)]
    for (event, record), (span, twin) in zip(take.events_with_records, _places(take), strict=True):
        values = {**record.fields, "caption": event.caption}
        yield [Label(span, *label, twin) for label in _marked_values(EventLabels.model_fields, values, record.fields)]


def all_labels(take: Take) -> list[Label]:
    return [label for labels in label_groups(take) for label in labels]


def with_labels(take: Take, labels: list[Label]) -> Take:
    """Each label's span must be that of an event in the take."""
    groups: dict[tuple[Span | None, int, str], dict[str, Any]] = {}
    for label in labels:
        groups.setdefault((label.span, label.twin, label.maker), {})[label.field] = label.value
    events = dict(zip(_places(take), take.events_with_records, strict=True))
    for (span, twin, maker), values in groups.items():
        if span is None:
            take = with_global_labels(replace(take, fields=_with_hashes(take.fields, values, maker)), values, maker)
        else:
            event, record = events[span, twin]
            record = replace(record, fields=_with_hashes(record.fields, values, maker))
            events[span, twin] = labelled_event(event, record, values, maker)
    return take.with_events(events.values())


def answered(labels: list[Label], answer: VideoLabels | EventLabels, maker: str) -> list[Label]:
    values = {name: cell_text(name, value) if name == CAMERA else value for name, value in answer}
    return [label._replace(value=values[label.field], maker=maker) for label in labels if label.is_replaceable]


def cell_text(field: str, value: object) -> str:
    """One spelling for a value, so that a spreadsheet's own changes do not pass for corrections."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = "" if value is None else plain_text(str(value))
    return (camera_name(text) or text) if field == CAMERA else text


def _marked_values(names: Iterable[str], values: Fields, fields: Fields) -> Iterator[tuple[str, Any, str]]:
    """Each label's name, value and maker. A model's value that has been edited counts as a person's."""
    marks, hashes = makers(fields), _hashes(fields)
    for name in names:
        value, maker = values.get(name), marks.get(name, "")
        value = None if isinstance(value, str) and value.strip() in ("", UNCAPTIONED) else value
        by_model = value is not None and name in hashes and maker.startswith(MODEL)
        yield name, value, PERSON if by_model and hashes[name] != short_digest(cell_text(name, value)) else maker


def _with_hashes(fields: Fields, values: Fields, maker: str) -> Fields:
    if not maker.startswith(MODEL):
        return fields
    hashes = {name: short_digest(cell_text(name, value)) for name, value in values.items()}
    return {**fields, MODEL_VALUES: _hashes(fields) | hashes}


def _hashes(fields: Fields) -> dict[str, Any]:
    return hashes if isinstance(hashes := fields.get(MODEL_VALUES), dict) else {}


def _places(take: Take) -> Iterator[tuple[Span, int]]:
    """Each event's span, and how many earlier events have the same span."""
    return ((span, twin) for span, twins in groupby(spans_of(take)) for twin, _ in enumerate(twins))


def with_reviews(takes: Iterable[Take], out: Path) -> dict[str, Take]:
    """`takes` by id, with people's labels from the earlier output `out`. A person's label in `takes` wins."""
    by_id = {}
    for given in takes:  # a label that was edited by hand gets its true mark
        by_id[given.id] = with_labels(given, [label for label in all_labels(given) if label.maker == PERSON])
    for earlier in read_earlier(out):
        if reviewed := [label for label in all_labels(earlier) if label.maker in (PERSON, CONFIRMED)]:
            take = by_id.get(earlier.id)
            now = {label.place: label for label in all_labels(take)} if take else {}
            if not take or any(label.place not in now for label in reviewed):
                raise InputError(
                    f"{out}: has reviewed labels for {earlier.id}, which is now absent or has other events, so it is "
                    "left as it is; choose another output"
                )
            by_id[take.id] = with_labels(take, [label for label in reviewed if now[label.place].is_replaceable])
    return by_id
