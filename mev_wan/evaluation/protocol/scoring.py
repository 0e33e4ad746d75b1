"""MEV-Eval's scoring rule, from a judge's answer to EEA, EOA, TGA and BTC."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from typing import Any, NamedTuple

from mev_wan.errors import InputError, printable

MAX_EVENTS = 100  # the pairs grow with the square
WORST, BEST = 1.0, 5.0
TRUE_WORDS = frozenset({"true", "yes", "1", "correct", "executed", "grounded"})
LEFT_OUT = "(left out of the judge's answer)"

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    eea: float  # event execution accuracy
    eoa: float  # event order accuracy
    tga: float  # temporal grounding accuracy
    btc: float  # boundary transition coherence


class Counts(NamedTuple):
    """What the scores are worked out from, under the official names."""

    executed_events: int
    grounded_events: int
    correct_order_pairs: int
    num_order_pairs: int
    boundary_score_sum: float
    num_boundaries: int


METRICS = Scores._fields


class YesNo(NamedTuple):
    ok: bool
    evidence: str = ""


class Rating(NamedTuple):
    score: float  # from 1 to 5
    evidence: str = ""


@dataclass(frozen=True)
class Judgement:
    """An answer with every unit present. `executed[0]` is event 1, and `boundaries[0]` follows it."""

    executed: tuple[YesNo, ...]
    grounded: tuple[YesNo, ...]
    pairs: Mapping[tuple[int, int], YesNo]  # for each i < j, counted from 1
    boundaries: tuple[Rating, ...]
    notes: str = ""

    @classmethod
    def from_answer(cls, answer: Mapping[str, Any], event_count: int) -> "Judgement":
        """A unit that is left out or malformed is false, or rated 1. Of a unit given twice, the last counts."""
        if not 1 <= event_count <= MAX_EVENTS:
            raise InputError(f"a video is judged on 1 to {MAX_EVENTS} events, not {event_count}")
        executed, grounded = (
            {_digits(unit.get("event_id")): _yes_no(unit, key) for unit in _units(answer, section)}
            for section, key in (("event_execution", "executed"), ("temporal_grounding", "grounded"))
        )
        pairs = {
            (_number(unit.get("before_event_id")), _number(unit.get("after_event_id"))): _yes_no(unit, "correct")
            for unit in _units(answer.get("event_order"), "pairwise_order")
        }
        ratings = {}
        for unit in _units(answer, "boundary_transition"):
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                score = min(BEST, max(WORST, float(unit["score"])))  # in this order, NaN becomes the worst
                ratings[str(unit["boundary_id"]).strip()] = Rating(score, _text(unit.get("evidence")))

        events, absent = range(1, event_count + 1), YesNo(False, LEFT_OUT)
        return cls(
            tuple(executed.get(event, absent) for event in events),
            tuple(grounded.get(event, absent) for event in events),
            {pair: pairs.get(pair, absent) for pair in combinations(events, 2)},
            tuple(ratings.get(f"{event}-{event + 1}", Rating(WORST, LEFT_OUT)) for event in events[:-1]),
            _text(answer.get("overall_notes")),
        )

    @property
    def counts(self) -> Counts:
        return Counts(
            sum(verdict.ok for verdict in self.executed),
            sum(verdict.ok for verdict in self.grounded),
            sum(verdict.ok for verdict in self.pairs.values()),
            len(self.pairs),
            sum(rating.score for rating in self.boundaries),
            len(self.boundaries),
        )

    @cached_property
    def scores(self) -> Scores:
        """One event has no pair and no boundary, and the official rule then gives 0."""
        executed, grounded, in_order, pairs, rated, boundaries = self.counts
        events = len(self.executed)
        return Scores(executed / events, in_order / max(pairs, 1), grounded / events, rated / (BEST * boundaries or 1))


def label(score: str) -> str:
    """A score's name as it is shown."""
    return score.upper() if score in METRICS else score.replace("_", " ").capitalize()


def _units(parent: object, key: str) -> Iterator[Mapping[str, Any]]:
    units = parent.get(key) if isinstance(parent, Mapping) else None
    return (unit for unit in (units if isinstance(units, list | tuple) else ()) if isinstance(unit, Mapping))


def _yes_no(unit: Mapping[str, Any], key: str) -> YesNo:
    value = unit.get(key)
    if isinstance(value, str):
        value = value.strip().lower() in TRUE_WORDS
    return YesNo(isinstance(value, int | float) and value != 0, _text(unit.get("evidence")))


def _digits(value: Any) -> int | None:
    """The official rule accepts an event's id only as digits. It rejects 1.0 and true here, but not in a pair."""
    if str(value).isdigit():
        return _number(value)
    if (number := _number(value)) is not None and number >= 0:
        _warn_of_ids()
    return None


@cache
def _warn_of_ids() -> None:
    logger.warning("An answer writes an event_id like 1.0, and not in plain digits. The official rule counts it false")


def _number(value: Any) -> int | None:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _text(value: object) -> str:
    return printable(value) if isinstance(value, str) else ""
