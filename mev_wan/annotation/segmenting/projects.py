"""Proposals out to LosslessCut, and corrections back."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from mev_wan.annotation.inputs import list_failures
from mev_wan.annotation.marks import LABELLED_BY, PERSON, TIMES
from mev_wan.annotation.outputs import Outputs
from mev_wan.annotation.sources import videos_folder
from mev_wan.data import UNCAPTIONED, EventRecord, Skipped, Take, read_annotations
from mev_wan.data.media import Media
from mev_wan.errors import InputError

EXPLANATION = "explanation"
NAME_BYTES = 255


class Projects:
    """A folder of `*-proj.llc` files, laid out as the footage is."""

    def __init__(self, folder: Path, footage: Path) -> None:
        self._folder, self._outputs = folder, Outputs(folder / ".proposals")  # so that it goes where the folder goes
        self._footage = videos_folder(footage.absolute())
        self._owners: dict[Path, str] = {}

    def exchange(self, take: Take, media: Media) -> Take | None:
        """Write the take's project, unless a person has changed it: then give the take as corrected there."""
        if media.member is not None:
            raise InputError("lies in a tar shard, which LosslessCut cannot open")
        video = self._folder / media.path.relative_to(self._footage)  # from the file found, and never from an id
        project = video.with_name(f"{video.stem}-proj.llc")
        if len(os.fsencode(project.name)) > NAME_BYTES:
            raise InputError("its name is too long for a project's file; shorten it")
        if (owner := self._owners.setdefault(project, take.id)) != take.id:
            raise InputError(f"would share {project} with {owner}; rename one of the videos")
        if not self._outputs.is_free(project):
            return _corrected(take, project, video.name)
        with self._outputs.writing(project) as draft:
            draft.write_text(_project(take, video.name), encoding="utf-8")
        if not os.path.lexists(video):  # LosslessCut looks for the video beside its project
            with suppress(OSError):  # a file system without links
                video.symlink_to(media.path)
        return None


def _project(take: Take, name: str) -> str:
    segments = [
        {"start": event.start, "end": event.end, "name": ""}
        | ({"tags": {EXPLANATION: record.fields[EXPLANATION]}} if EXPLANATION in record.fields else {})
        for event, record in zip(take.timeline.events, take.records, strict=True)
    ]
    return json.dumps({"version": 1, "mediaFileName": name, "cutSegments": segments}, indent=2) + "\n"


def _corrected(proposal: Take, project: Path, name: str) -> Take:
    """An event that still has its proposed times keeps its mark. A segment's name is its caption."""
    skipped: list[Skipped] = []
    takes = read_annotations(project, skipped.append, uncaptioned=True)
    if faults := [skip for skip in skipped if not skip.reason.endswith("marks a point")] or ([] if takes else skipped):
        raise InputError(str(faults[0]))  # the rest alone would pass for a deleted segment
    list_failures(skipped, len(takes))
    (saved,) = takes
    if saved.id != PureWindowsPath(name).name:
        raise InputError(f"{project}: is a project for {saved.id}")
    proposed = {
        (event.start, event.end): record.fields
        for event, record in zip(proposal.timeline.events, proposal.records, strict=True)
    }
    events = []
    for number, event in enumerate(saved.timeline.events, 1):
        if event.start < (end := min(event.end, proposal.timeline.duration)):  # LosslessCut's length counts the sound
            fields = {**proposed.get((event.start, end), {LABELLED_BY: {TIMES: PERSON}}), "event_id": number}
            if event.caption != UNCAPTIONED:
                fields[LABELLED_BY] = fields[LABELLED_BY] | {"caption": PERSON}
            events.append((replace(event, end=end), EventRecord(str(number), None, fields)))
        else:
            raise InputError(f"{project}: segment {number} starts at {event.start:g} s, after the video's end")
    return Take.from_events(proposal.id, proposal.timeline.prompt, events, proposal.fields)
