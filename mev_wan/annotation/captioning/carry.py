"""Taking reviewed labels over from the file that a stage is about to replace."""

from collections.abc import Iterable
from pathlib import Path

from mev_wan.annotation.captioning.labels import CONFIRMED, all_labels, with_labels
from mev_wan.annotation.inputs import read_earlier
from mev_wan.annotation.marks import PERSON
from mev_wan.data import Take
from mev_wan.errors import InputError


def with_reviews(takes: Iterable[Take], out: Path) -> dict[str, Take]:
    """By id. Where both have a person's label, that of `takes` is the later one, and stays."""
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
            by_id[take.id] = with_labels(take, [label for label in reviewed if now[label.place].is_open])
    return by_id
