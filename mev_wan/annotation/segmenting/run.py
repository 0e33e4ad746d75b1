"""The segment stage: videos in, back-to-back events with no captions yet out."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mev_wan.annotation.marks import by_model, cut_take, with_event_labels
from mev_wan.annotation.segmenting.embedded import EmbeddedSegmenter
from mev_wan.annotation.segmenting.projects import EXPLANATION, Projects, by_hand
from mev_wan.annotation.segmenting.prompted import PromptedSegmenter
from mev_wan.annotation.stage import Results, Stage, list_failures, read_earlier, read_input, share
from mev_wan.annotation.videos import find_videos, media_seconds
from mev_wan.data import Footage, Skipped, Take, write_annotations
from mev_wan.data.annotations.takes import skipping
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.vlm import ask_all, count_unanswered


def segment(
    footage: Path,
    annotations: Path | None,
    out: Path,
    segmenter: EmbeddedSegmenter | PromptedSegmenter,
    projects: Path | None,
    dry_run: bool,
    **pace: Any,
) -> list[str]:
    """Segments the takes in `annotations`, ignoring their own events; without it, every video in `footage`."""
    stage = Stage(out, "segmenting", {"name": segmenter.name} | segmenter.settings(), kind="segment")
    stage.check(out)
    given = {take.id: take for take in read_input(annotations)} if annotations else {}
    videos, skipped = _whole_videos(given.values(), Footage(footage)) if annotations else find_videos(footage)
    list_failures([] if videos else skipped, 0)
    if isinstance(segmenter, PromptedSegmenter):
        to_ask = videos if dry_run else share(videos)
        lengths, failed = Stage(out, "timing").run_alone(to_ask, media_seconds, stage.file_key)
        asked = {id: segmenter.questions(videos[id], seconds) for id, seconds in lengths.items()}
        questions = list(chain.from_iterable(asked.values()))
        if dry_run:
            return [f"{count_unanswered(segmenter.model, questions, stage.answers):,} calls to make"]
        outcomes, done = iter(ask_all(segmenter.model, questions, stage.answers, title="Segmenting", **pace)), {}
        for id, seconds in lengths.items():
            with skipping(id, failed):
                done[id] = seconds, *segmenter.conclude(seconds, list(islice(outcomes, len(asked[id]))))
        results = stage.gather(videos, Results(done, failed), stage.file_key)
    elif dry_run:
        return ["0 calls to make"]
    else:
        segmenter.load()
        results = stage.run(videos, lambda one: (media_seconds(one), segmenter.boundaries(one), []), stage.file_key)
    if results is None:
        return []

    exchange, earlier = projects and Projects(projects, footage).exchange, {take.id: take for take in read_earlier(out)}
    takes, resaved, skipped = {}, set(), skipped + results.failed
    for id, proposal in track(results.done.items(), "Writing", delay=2):
        with skipping(id, skipped):
            take = _proposed_take(id, given[id].fields if given else {}, by_model(segmenter.name), *proposal)
            if saved := exchange and exchange(take, videos[id], earlier.get(id)):
                resaved.add(id)
            takes[id] = saved or take
    # Corrections that no project holds any more stay as they were.
    carried = {id: take for id, take in earlier.items() if id not in resaved and by_hand(take)}
    if gone := carried.keys() - videos.keys() - {skip.place for skip in skipped}:
        raise InputError(
            f"{out}: has corrections for {min(gone)}, which is no longer in the input, so it is left as it is; "
            "choose another output"
        )
    list_failures(skipped, len(takes := takes | carried))
    stage.write(out, write_annotations, takes.values())

    lines = [f"{out}: {len(takes):,} videos, {sum(len(take.timeline.events) for take in takes.values()):,} events"]
    if projects:
        corrected = sum(by_hand(takes[id]) for id in resaved)
        lines.append(f"{projects}: LosslessCut projects, of which {corrected:,} hold corrections")
    if carried:
        lines.append(f"{len(carried):,} videos keep the corrections that were in {out}; remove it to drop them")
    return lines


def _whole_videos(takes: Iterable[Take], footage: Footage) -> tuple[dict[str, Media], list[Skipped]]:
    videos, skipped = {}, list[Skipped]()
    for take in takes:
        with skipping(take.id, skipped):
            if not footage.is_whole(take):
                raise InputError("is stored as one file for each event, but segmenting needs the whole video")
            videos[take.id] = footage.media(take)[0]
    return videos, skipped


def _proposed_take(
    id: str, fields: Mapping[str, Any], by: str, seconds: float, cuts: list[float], texts: list[str | None]
) -> Take:
    take = cut_take(id, [0.0, *(time for time in cuts if time < seconds), seconds], by, {**fields, "duration": seconds})
    for index, text in enumerate(texts):
        take = with_event_labels(take, index, {EXPLANATION: text}, by) if text else take
    return take
