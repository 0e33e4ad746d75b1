"""The Ultra-Wan baseline's events: one caption for the whole group, cut at its temporal connectives."""

import re
from collections.abc import Iterable

from mev_wan.timeline import Event, Timeline

# Most cut only where they open a clause: "he finally stands" and "the next room" are one event each.
_OPENERS = r"then|after that|after this|afterwards?|next(?!\s+(?:to|door)\b)|finally|subsequently"
_CLAUSE_START = r"^|[,;:.!?]\s+(?:and\s+)?|\s+and\s+"
_AFTER_NO_SUBJECT = "".join(rf"(?<!\b{word})" for word in ("he", "she", "it", "they", "who", "is", "are"))
_CONNECTIVE = re.compile(
    rf"(?:(?:{_CLAUSE_START})(?:{_OPENERS})|{_AFTER_NO_SUBJECT}\s+then)(?:,?\s+(?:{_OPENERS}))*\b", re.IGNORECASE
)


def cut_captions(events: Iterable[Event]) -> list[str]:
    caption = Timeline("", events).flat_prompt()
    pieces = (piece.strip(" ,;:\n\t") for piece in _CONNECTIVE.split(caption))
    return [piece for piece in pieces if any(letter.isalnum() for letter in piece)] or [caption]
