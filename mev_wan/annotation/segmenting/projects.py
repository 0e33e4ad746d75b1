"""Proposals out to LosslessCut, and corrections back."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from mev_wan.annotation.marks import LABELLED_BY, PERSON, TIMES, makers, spans_of
from mev_wan.annotation.stage import Outputs, list_failures, read_earlier
from mev_wan.data import UNCAPTIONED, EventRecord, Skipped, Take, read_annotations, write_annotations
from mev_wan.data.footage import videos_folder
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.files.content import hash_value

EXPLANATION = "explanation"
NAME_BYTES = 255
PROPOSALS = ".proposals"  # its work folder is inside the projects' folder, so that copies of that keep it


class Projects:
    """A folder of `*-proj.llc` files, laid out as the footage is."""

    def __init__(self, folder: Path, footage: Path) -> None:
        self._folder, self._outputs = folder, Outputs(folder / PROPOSALS)
        self._footage = videos_folder(footage.absolute())
        self._owners: dict[Path, str] = {}

    def exchange(self, take: Take, media: Media, earlier: Take | None = None) -> Take | None:
        """Write the take's project, unless a person has edited it. Returns the take in a project that was re-saved.

        A project is compared with the proposal that it was written from or, where that is not kept, with `earlier`.
        """
        if media.member is not None:
            raise InputError("lies in a tar shard, which LosslessCut cannot open")
        video = self._folder / media.path.relative_to(self._footage)  # from the file found, and never from an id
        project = video.with_name(f"{video.stem}-proj.llc")
        if len(os.fsencode(project.name)) > NAME_BYTES:
            raise InputError("its name is too long for a project's file; shorten it")
        if (owner := self._owners.setdefault(project, take.id)) != take.id:
            raise InputError(f"would share {project} with {owner}; rename one of the videos")
        written = self._outputs.folder / "proposed" / f"{hash_value(project.relative_to(self._folder))[:32]}.json"
        if resaved := not self._outputs.is_free(project):
            proposal = next(iter(read_earlier(written)), earlier or take)
            saved, has_notes = _corrected(take, proposal, project, video.name)
            if by_hand(saved) or has_notes or spans_of(saved) == spans_of(take):
                if not written.exists():
                    write_annotations(written, [proposal])
                return saved
            project.unlink()  # it holds only the earlier proposal
        self._outputs.write(project, Path.write_bytes, _project(take, video.name).encode())
        write_annotations(written, [take])
        if not os.path.lexists(video):  # LosslessCut looks for the video beside its project
            with suppress(OSError):  # a file system without links
                video.symlink_to(media.path)
        return take if resaved else None


def by_hand(take: Take) -> bool:
    """Whether a person has edited the take. Deleting a segment leaves no mark, only a gap."""
    covered = sum(event.duration for event in take.timeline.events)
    marked = any(PERSON in makers(record.fields).values() for record in take.records)
    return marked or covered < take.fields.get("duration", 0) - 1e-3


def unopened(path: Path, ids: Collection[str]) -> set[str]:
    """Of the ids that were read from `path`, those whose project is still byte for byte as `Projects` wrote it."""
    path, found = path.resolve(), set()
    folders = [outputs for at in (path, *path.parents) if (outputs := Outputs(at / PROPOSALS)).folder.is_dir()]
    root, files = (path, path.rglob("*-proj.llc")) if path.is_dir() else (path.parent, [path])
    for file in files:
        if any(outputs.is_free(file) for outputs in folders) and file.stat().st_size:
            name = json.loads(file.read_bytes())["mediaFileName"]
            full = (file.parent / name).relative_to(root).as_posix()  # its id, where two videos have one name
            found.add(full if full in ids else name)
    return found


def _project(take: Take, name: str) -> str:
    segments = [
        {"start": event.start, "end": event.end, "name": ""}
        | ({"tags": {EXPLANATION: record.fields[EXPLANATION]}} if EXPLANATION in record.fields else {})
        for event, record in take.events_with_records
    ]
    return json.dumps({"version": 1, "mediaFileName": name, "cutSegments": segments}, indent=2) + "\n"


def _corrected(take: Take, proposal: Take, project: Path, name: str) -> tuple[Take, bool]:
    """`take` with the project's events, and whether the project also has a person's markers or tags.

    An event that still has its proposed times keeps its mark. A segment's name is its caption.
    """
    skipped: list[Skipped] = []
    takes = read_annotations(project, skipped.append, uncaptioned=True)
    if faults := [skip for skip in skipped if not skip.reason.endswith("marks a point")] or ([] if takes else skipped):
        raise InputError(str(faults[0]))  # skipping a broken segment would look as if a person had deleted it
    list_failures(skipped, len(takes))
    (saved,) = takes
    if saved.id != PureWindowsPath(name).name:
        raise InputError(f"{project}: is a project for {saved.id}")
    proposed = {span: record.fields for span, record in zip(spans_of(proposal), proposal.records, strict=True)}
    events, has_notes = [], bool(skipped)
    for number, (event, record) in enumerate(saved.events_with_records, 1):
        if event.start >= (end := min(event.end, take.timeline.duration)):  # LosslessCut's length counts the sound
            raise InputError(f"{project}: segment {number} starts at {event.start:g} s, after the video's end")
        before = proposed.get((event.start, end), {})
        kept = {EXPLANATION: before[EXPLANATION]} if EXPLANATION in before else {}
        marks = {TIMES: PERSON} | {field: maker for field, maker in makers(before).items() if field != "caption"}
        if event.caption != UNCAPTIONED:
            marks["caption"] = PERSON
        has_notes |= record.fields.get("tags") not in (None, {}, kept)
        fields = {"event_id": number, LABELLED_BY: marks, **kept}
        events.append((replace(event, end=end), EventRecord(str(number), None, fields)))
    return take.with_events(events), has_notes
