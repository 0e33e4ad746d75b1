"""LosslessCut's project files: JSON5, one video each."""

from pathlib import Path, PureWindowsPath

from mev_wan.data.annotations.formats.entries import Entry, Fields
from mev_wan.data.annotations.formats.json_files import each_event
from mev_wan.errors import InputError
from mev_wan.files.documents import open_text
from mev_wan.timeline.fields import as_mapping, list_field, text_field

MAX_BYTES = 1 << 18  # the JSON5 parser is pure Python
SIGNATURE = "cutsegments"


def project_entry(path: Path) -> Entry:
    import json5

    with open_text(path, MAX_BYTES) as file:
        text = file.read()
    try:
        document = json5.loads(text, allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON5: {str(error).replace('<string>:', 'line ')}") from None
    project = as_mapping(document, "mediaFileName and cutSegments")
    name = PureWindowsPath(text_field(project, "mediafilename")).name or path.stem.removesuffix("-proj")
    return Entry("the project", {"uuid": name}, each_event(list_field(project, SIGNATURE), _segment))


def _segment(item: object) -> Fields:
    segment = as_mapping(item, "start, end and name")
    if segment.get("end") is None:
        raise InputError("has no end, so it marks a point")
    span = {"start_time": segment.pop("start", 0.0), "end_time": segment.pop("end")}
    return {"caption": segment.pop("name", None)} | segment | span
