"""What must be known of each take's footage before any is encoded. The cache remembers it for unchanged files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from mev_wan.data import Footage, Take
from mev_wan.errors import InputError
from mev_wan.files.stored import read_stored
from mev_wan.progress import track
from mev_wan.runtime import Ranks
from mev_wan.training.cache.manifest import content_key, write_record

SURVEYS = "footage.json"
_TAKES_A_ROUND = 128  # for each rank, between saves
_THREADS = 4


class Survey(NamedTuple):
    fingerprint: str
    seconds: float | None  # of a whole video
    size: tuple[int, int] | None  # read only where there are sizes to choose from
    corrections: list[tuple[int, str]]


class _SavedSurveys(BaseModel):
    """`footage.json`. Whatever it lacks is worked out again."""

    format_version: Literal[1] = 1
    footage: dict[str, Survey] = {}  # by a hash of the files' paths, sizes and dates


def survey_takes(
    takes: Sequence[Take], footage: Footage, sized: bool, cache: Path, ranks: Ranks
) -> tuple[dict[str, Survey], dict[str, str]]:
    """By take id: the surveys, and why the other takes cannot be read."""
    saved = _SavedSurveys()
    with suppress(InputError):  # a damaged file only means hashing again
        saved = read_stored(cache / SURVEYS, _SavedSurveys)

    def examine(take: Take) -> tuple[str, str, Survey | str]:
        try:
            stamp = content_key([media.stamp() for media in footage.media(take)], footage.is_whole(take))
            if not (survey := saved.footage.get(stamp)):
                survey = Survey(footage.fingerprint(take), footage.seconds(take), None, footage.corrections(take))
            return take.id, stamp, survey._replace(size=footage.size(take)) if sized and not survey.size else survey
        except InputError as error:
            return take.id, "", str(error)

    found: list[tuple[str, str, Survey | str]] = []
    step = _TAKES_A_ROUND * ranks.count
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in track(range(0, len(takes), step), "Hashing videos"):
            by_rank: list[list[Any]] = ranks.each(list, pool.map(examine, ranks.share(takes[first : first + step])))
            found += (latest := list(chain(*by_rank)))
            fresh = {stamp: survey for _, stamp, survey in latest if stamp}
            if not fresh.items() <= saved.footage.items():
                saved.footage |= fresh
                ranks.first(write_record, cache / SURVEYS, saved)
    faults = {id: fault for id, _, fault in found if isinstance(fault, str)}
    return {id: survey for id, _, survey in found if not isinstance(survey, str)}, faults
