"""The merge stage: several annotators' files in, and the events that most of them agree on out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from mev_wan.annotation.marks import LABELLED_BY, MODEL, TIMES, Span, by_model, makers, spans_of
from mev_wan.annotation.segmenting.boundaries import EPSILON, boundaries, match, match_times, temporal_iou
from mev_wan.annotation.segmenting.projects import unopened
from mev_wan.annotation.stage import Outputs, list_failures, read_input
from mev_wan.data import UNCAPTIONED, EventRecord, Skipped, Take, write_annotations
from mev_wan.data.annotations.formats.entries import stated_length
from mev_wan.data.annotations.takes import skipping
from mev_wan.data.names import group_by_video
from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline import Event, Timeline

TOLERANCE = 0.5
TABLES = (".csv", ".tsv", ".txt")

Files = list[tuple[str, list[Take]]]


class Consensus(NamedTuple):
    take: Take
    agreed: list[float]
    disputed: list[float]  # boundaries with too few votes
    unanimous: int
    marks: list[list[float]]  # each annotator's boundaries


def find_consensus(id: str, takes: Sequence[Take], tolerance: float = TOLERANCE) -> Consensus:
    """A boundary stands, at its marks' median, when more than half of the annotators mark it within `tolerance`."""
    takes = sorted(takes, key=lambda take: (spans_of(take), repr(take)))  # so that input order changes nothing
    spans, needed = [spans_of(take) for take in takes], len(takes) // 2 + 1
    firsts, lasts = [own[0][0] for own in spans], [take.timeline.duration for take in takes]
    start = _around(firsts, sorted(firsts)[needed - 1], tolerance)
    end = _around(lasts, sorted(lasts)[-needed], tolerance)
    # An annotator who starts late or stops early has marked a boundary there.
    marks = [
        sorted({*boundaries(own), *(edge for edge in outer if start + tolerance < edge < end - tolerance)})
        for own, *outer in zip(spans, firsts, lasts, strict=True)
    ]
    clusters = [(round(median(times), 6), len(times)) for times in _cluster(marks, tolerance)]
    agreed = sorted({time for time, votes in clusters if votes >= needed and start < time < end})
    # A lone mark where the others start or stop is the same edge, and no dispute.
    edges = [edge for edge, outer in ((start, min(firsts)), (end, max(lasts))) if abs(edge - outer) > tolerance]
    lone = [time for time, votes in clusters if votes < needed]
    disputed = sorted(time for time in lone if all(abs(time - edge) > tolerance for edge in edges))

    times_by = f"consensus of {len(takes)}"
    if any(makers(record.fields).get(TIMES, "").startswith(MODEL) for take in takes for record in take.records):
        times_by = by_model(times_by)
    events: list[tuple[Event, EventRecord]] = []
    for span in pairwise([start, *agreed, end]):
        half = (span[1] - span[0]) / 2 + EPSILON  # a stretch that most leave over half unmarked stays a gap
        if start < end and sum(take.unannotated_seconds(*span) <= half for take in takes) >= needed:
            caption, marked = _caption(takes, span)
            fields = {"event_id": len(events) + 1, LABELLED_BY: {TIMES: times_by} | marked}
            events.append((Event(caption, *span), EventRecord(str(len(events) + 1), None, fields)))
    if not events:
        raise InputError("most annotators have no stretch of it in common")
    summary = {"annotators": len(takes), "disputed": disputed}
    described = max(takes, key=lambda take: (bool(take.timeline.prompt), len(take.fields)))
    video: dict[str, Any] = {**described.fields, "uuid": id, "consensus": summary}
    if (stated_length(video) or end) < end:
        del video["duration"]
    unanimous = sum(votes == len(takes) and time in agreed for time, votes in clusters)
    return Consensus(Take.from_events(id, described.timeline.prompt, events, video), agreed, disputed, unanimous, marks)


def _around(times: list[float], centre: float, tolerance: float) -> float:
    return median(time for time in times if abs(time - centre) <= tolerance)


def _cluster(marks: list[list[float]], tolerance: float) -> list[list[float]]:
    """Each annotator's marks join the clusters so far one to one, so nobody votes twice for a boundary."""
    clusters: list[dict[int, float]] = []  # by annotator
    for who, own in enumerate(marks):
        distances = np.array([np.abs(np.subtract.outer(own, [*times.values()])).min(axis=1) for times in clusters])
        pairs = match(distances.reshape(len(clusters), len(own)), tolerance)
        for row, column in pairs:
            clusters[row][who] = own[column]
        taken = {column for _, column in pairs}
        clusters += [{who: time} for column, time in enumerate(own) if column not in taken]
    # A mark between two others agrees with both, even if they came first and stand apart.
    joined: list[dict[int, float]] = []
    for times in sorted(clusters, key=lambda times: median(times.values())):
        last = joined[-1] if joined else {}
        if last and last.keys().isdisjoint(times) and min(times.values()) - max(last.values()) <= tolerance + EPSILON:
            last |= times
        else:
            joined.append(times)
    return [list(times.values()) for times in joined]


def _caption(takes: Sequence[Take], span: Span) -> tuple[str, dict[str, str]]:
    """The commonest wording, or else the best-fitting. An annotator's events inside `span` are told in order."""
    offers = []
    for take in takes:
        pairs, overlaps = take.events_with_records, temporal_iou(spans_of(take), [span])[:, 0]
        inside = [n for n, (start, end) in enumerate(spans_of(take)) if span[0] <= (start + end) / 2 < span[1]]
        inside = inside or [int(overlaps.argmax())]
        chosen = [pairs[n] for n in inside if overlaps[n] and pairs[n][0].caption != UNCAPTIONED]
        if distinct := {event.caption: event for event, _ in chosen}.values():
            by = filter(None, (makers(record.fields).get("caption") for _, record in chosen))
            maker = min(by, key=lambda maker: not maker.startswith(MODEL), default=None)
            offers.append((Timeline("", distinct).flat_prompt(), overlaps.max(), maker))
    votes = Counter(text for text, _, _ in offers)
    text, _, maker = max(offers, key=lambda offer: (votes[offer[0]], offer[1]), default=(UNCAPTIONED, 0, None))
    return text, {"caption": maker} if maker else {}


def merge(paths: Sequence[Path], out: Path, tolerance: float, drop_disputed: bool, time_unit: str | None) -> list[str]:
    """Each path is one annotator's file or folder, of any number of videos. A video needs two annotators."""
    Outputs(out, "merge").check(out)
    if not 0 <= tolerance < float("inf"):
        raise InputError(f"the tolerance must be 0 seconds or more, not {tolerance}")
    if twice := [path for path, count in Counter(map(Path.resolve, paths)).items() if count > 1]:
        raise InputError(f"{twice[0]}: is given twice, but an annotator has one vote")
    files: Files = []
    unseen = []
    for path in track(sorted(paths), "Reading", delay=2):
        given = read_input(path, time_unit)
        ids = unopened(path, {take.id for take in given})
        unseen += [Skipped(f"{path}: {id}", "was never saved in LosslessCut, so it is no vote") for id in sorted(ids)]
        files.append((str(path), [take for take in given if take.id not in ids]))
    files, assumed = _name_tables(files)
    groups, skipped = group_by_video(files)
    if all(len(takes) < 2 for takes in groups.values()):
        if unseen:
            raise InputError(f"no video has two votes. {unseen[0]}")
        raise InputError(
            f"no video is named by two of the files, which name {', '.join(list(groups)[:3])}. Give each annotator's "
            "file or folder; a table with no video column describes the video that it is named after, as in "
            "ann/clip.mp4.csv and bob/clip.mp4.csv"
        )
    videos = []
    for id, takes in track(groups.items(), "Merging", delay=2):
        with skipping(id, skipped):
            if len(takes) < 2:
                raise InputError(f"only {files[min(takes)][0]} annotates it")
            videos.append(find_consensus(id, list(takes.values()), tolerance))
    list_failures(skipped := skipped + unseen, len(videos))
    kept = [video.take for video in videos if not (drop_disputed and video.disputed)]
    Outputs(out, "merge").write(out, write_annotations, kept)

    lines = [f"No video is named in {', '.join(assumed)}: taken to describe {videos[0].take.id}"] if assumed else []
    for video in videos:
        if drop_disputed and video.disputed:
            lines.append(f"Filtered {video.take.id}: no agreement at {', '.join(f'{t:g}' for t in video.disputed)} s")
    lines += _agreement(videos, tolerance)
    lines += [f"Not merged: {len(skipped):,}, such as {skipped[0]}"] if skipped else []
    return [*lines, f"{out}: {len(kept):,} videos, {sum(len(take.timeline.events) for take in kept):,} events"]


def _agreement(videos: list[Consensus], tolerance: float) -> Iterator[str]:
    """Boundary F1 is pooled over the pairs of annotators and the videos."""
    pairs = [pair for video in videos for pair in combinations(video.marks, 2)]
    marked = sum(len(left) + len(right) for left, right in pairs)
    f1 = 2 * sum(len(match_times(*pair, tolerance)) for pair in pairs) / marked if marked else 1.0
    yield f"Agreement: boundary F1 {f1:.3f} between annotators, within {tolerance:g} s"
    agreed, disputed = sum(len(video.agreed) for video in videos), sum(len(video.disputed) for video in videos)
    yield f"Boundaries: {agreed:,} stand ({sum(one.unanimous for one in videos):,} unanimous), {disputed:,} disputed"
    yield f"Videos: {sum(not video.disputed for video in videos):,} of {len(videos):,} have no dispute"


def _name_tables(files: Files) -> tuple[Files, list[str]]:
    """In `ann.csv bob.csv cai.llc` the tables are named after people, as no other file knows a video by those names."""
    groups, _ = group_by_video(files)
    nameless = [
        index
        for index, (path, takes) in enumerate(files)
        if Path(path).suffix.lower() in TABLES
        and [take.id for take in takes] == [Path(path).stem]
        and Path(Path(path).stem).suffix.lower() not in VIDEO_SUFFIXES
    ]
    named = [id for id, takes in groups.items() if not takes.keys() <= set(nameless)]
    if not nameless or len(named) > 1 or len(groups) < len(named) + len(nameless):
        return files, []
    id = min(named or groups)
    renamed = [
        (path, [replace(takes[0], id=id)] if index in nameless else takes) for index, (path, takes) in enumerate(files)
    ]
    return renamed, [files[index][0] for index in nameless]
