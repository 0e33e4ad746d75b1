"""Reading a dataset's annotations. A broken entry is reported and the rest is kept."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from mev_wan.data.annotations.formats import charades
from mev_wan.data.annotations.formats.clip_folders import clip_entries, pair_clips
from mev_wan.data.annotations.formats.columns import is_unit
from mev_wan.data.annotations.formats.entries import Entry, Uncaptioned, build_takes
from mev_wan.data.annotations.formats.json_files import PROJECT_KEY, json_entries, project_entry, timed_records
from mev_wan.data.annotations.formats.sheets import is_parquet
from mev_wan.data.annotations.formats.tables import table_entries
from mev_wan.data.annotations.mev_metadata import add_metadata
from mev_wan.data.annotations.takes import Skipped, Take
from mev_wan.data.video.media import visible_files
from mev_wan.errors import InputError, located
from mev_wan.files.documents import JSON_LINES, open_text

RELEASE_FILES = (
    "annotations/mev.json",
    "annotations/sample_mev.json",
    "metadata/events.parquet",
    "metadata/events.csv",
)
CLIP_LISTS = ("metadata.jsonl", "metadata.json", "metadata.parquet")  # and any .csv

_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")

logger = logging.getLogger(__name__)


def read_annotations(
    path: str | Path,
    on_skip: Callable[[Skipped], object] | None = None,
    *,
    time_unit: str | None = None,
    uncaptioned: Uncaptioned = "marked",
) -> list[Take]:
    """The takes of a file in any known format, of a MEV release, or of a folder of clips with their annotations.

    What is left out goes to `on_skip`, or to the log. `time_unit` is the unit of times whose file states none: "s",
    "ms", a rate such as "25fps", or "frames" at the file's own rate.

    `uncaptioned` says which events with no caption are kept, with `UNCAPTIONED` for one: all, none, or those "marked"
    as waiting for one by a dataset stage.
    """
    path = Path(path)
    if time_unit is not None and not is_unit(time_unit):
        raise InputError(f"the time unit must be s, ms, frames or a frame rate such as 25fps, not {time_unit!r}")
    path = next((file for name in RELEASE_FILES if (file := path / name).is_file()), path)
    with located(path):
        entries = (_folder if path.is_dir() else _file)(path, time_unit, uncaptioned is True)
        results = list(build_takes(entries, uncaptioned))
        if not results:
            raise InputError("holds no events")
    takes = [result for result in results if isinstance(result, Take)]
    skips = [Skipped(f"{path}: {skip.place}", skip.reason) for skip in results if isinstance(skip, Skipped)]
    skips += add_metadata(takes, path)
    for skip in skips:
        (on_skip or partial(logger.warning, "skipped %s"))(skip)
    return takes


def _file(path: Path, time_unit: str | None, uncaptioned: bool) -> Iterable[Entry | Skipped]:
    suffix = path.suffix.lower()
    if is_parquet(path):
        return table_entries(path, time_unit, uncaptioned)
    with open_text(path, newline=None) as file:
        head = file.read(1 << 16)
    if suffix == ".llc" or (_JSON.match(head) and re.search(rf"{PROJECT_KEY}\W?\s*:", head, re.IGNORECASE)):
        return [project_entry(path)]
    if (suffix in (".json", *JSON_LINES) and head.strip()) or _JSON.match(head):
        return timed_records(json_entries(path, time_unit, uncaptioned), path)
    if suffix not in (".csv", ".tsv") and charades.SIGNATURE.search(head):
        return charades.charades_entries(path, time_unit)
    return table_entries(path, time_unit, uncaptioned)


def _folder(folder: Path, time_unit: str | None, uncaptioned: bool) -> Iterator[Entry | Skipped]:
    """LosslessCut's projects; else tables of events; else a text beside each clip; else tables that list clips.

    A broken file loses only its own videos.
    """
    found = [file for file in visible_files(folder) if file.is_file()]
    captions = [text for texts in pair_clips(found).values() for text in texts]
    projects, tables = ([file for file in found if file.suffix.lower() == suffix] for suffix in (".llc", ".csv"))
    for table in tables if projects else ():
        yield Skipped(str(table.relative_to(folder)), "a CSV beside LosslessCut projects; give it a folder of its own")
    tables += [file for file in found if file.name.lower() in CLIP_LISTS and not captions]
    if not (files := projects or tables) and not captions:
        raise InputError(
            "holds no LosslessCut project (.llc), no .csv file, no video with a .txt of the same name, "
            f"no metadata.jsonl and no {RELEASE_FILES[0]}"
        )
    entries = []
    for file in files:
        name = file.relative_to(folder)
        try:
            for entry in list(_file(file, time_unit, uncaptioned)):
                if isinstance(entry, Skipped):
                    yield Skipped(f"{name}: {entry.place}", entry.reason)
                elif entry.whole_clip and captions:
                    raise InputError(f"is not read while texts such as {captions[0].name} lie beside the clips")
                else:
                    entries.append((name, entry._replace(place=str(name), line_name=f"{name}: {entry.line_name}")))
        except InputError as error:
            yield Skipped(str(name), str(error))
    if captions and not entries:
        yield from clip_entries(folder, found)
    elif captions:
        reason = f"it and the other {len(captions) - 1:,} texts beside clips are not read while {entries[0][0]} is here"
        yield Skipped(str(captions[0].relative_to(folder)), reason)
    counts = Counter(str(entry.fields.get("uuid")) for _, entry in entries)
    for name, entry in entries:
        uuid = entry.fields.get("uuid")
        if uuid not in (None, "") and (counts[str(uuid)] > 1 or entry.whole_clip):  # cameras reuse names
            entry.fields["uuid"] = (name.parent / str(uuid)).as_posix()
        yield entry
