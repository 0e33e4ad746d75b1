"""The segment stage: videos in, back-to-back events with no captions yet out."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.annotation.marks import by_model, cut_take, with_event_labels
from mev_wan.annotation.segmenting.embedded import EmbeddedSegmenter
from mev_wan.annotation.segmenting.projects import EXPLANATION, Projects, by_hand
from mev_wan.annotation.segmenting.prompted import PromptedSegmenter
from mev_wan.annotation.stage import Results, Stage, list_failures, read_earlier, read_input, share
from mev_wan.annotation.videos import find_videos, media_seconds
from mev_wan.data import Footage, Skipped, Take, write_annotations
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.vlm import ask_all, count_unanswered


class Segmented(NamedTuple):
    takes: list[Take]
    corrected: int  # takes that came from a changed project
    carried: int  # corrected takes that no project holds any more, and that stay as they were


class Segmentation:
    """Segments the takes in `annotations`, ignoring their own events; without it, every video in `footage`."""

    def __init__(
        self,
        footage: Path,
        out: Path,
        segmenter: EmbeddedSegmenter | PromptedSegmenter,
        annotations: Path | None = None,
        projects: Path | None = None,
    ) -> None:
        self._out, self._segmenter = out, segmenter
        self._stage = Stage(out, "segmenting", {"name": segmenter.name} | segmenter.settings(), kind="segment")
        self._stage.check(out)
        self._projects = Projects(projects, footage) if projects else None
        self._fields: dict[str, Mapping[str, Any]] = {}
        self._videos, self._skipped = self._find(annotations, footage) if annotations else find_videos(footage)
        list_failures([] if self._videos else self._skipped, 0)

    def count_calls(self) -> int:
        if isinstance(self._segmenter, EmbeddedSegmenter):
            return 0
        planned = self._plan(self._segmenter, self._videos).done.values()
        return count_unanswered(self._segmenter.model, [q for _, asked in planned for q in asked], self._stage.answers)

    def run(self, **ask_options: Any) -> Segmented | None:
        """None on a rank that finished before the others."""
        segmenter, stage = self._segmenter, self._stage
        if isinstance(segmenter, EmbeddedSegmenter):
            segmenter.load()
            results = stage.run(self._videos, lambda v: (media_seconds(v), segmenter.boundaries(v), []), stage.file_key)
        else:
            results = self._ask(segmenter, ask_options)
        if results is None:
            return None
        takes, corrected, skipped = {}, set(), self._skipped + results.failed
        earlier = {take.id: take for take in read_earlier(self._out)}
        for id, proposal in track(results.done.items(), "Writing", delay=2):
            try:
                take = self._take(id, *proposal)
                if self._projects and (changed := self._projects.exchange(take, self._videos[id], earlier.get(id))):
                    take = changed
                    corrected.add(id)
                takes[id] = take
            except InputError as error:
                skipped.append(Skipped(id, str(error)))
        carried = {id: take for id, take in earlier.items() if id not in corrected and by_hand(take)}
        if gone := carried.keys() - self._videos.keys() - {skip.place for skip in skipped}:
            raise InputError(
                f"{self._out}: has corrections for {min(gone)}, which is no longer in the input, so it is left as it "
                "is; choose another output"
            )
        list_failures(skipped, len(takes := takes | carried))
        stage.write(self._out, write_annotations, takes.values())
        return Segmented(list(takes.values()), sum(by_hand(takes[id]) for id in corrected), len(carried))

    def _find(self, annotations: Path, folder: Path) -> tuple[dict[str, Media], list[Skipped]]:
        takes, footage, videos, skipped = read_input(annotations), Footage(folder), {}, []
        for take in takes:
            try:
                if not footage.is_whole(take):
                    raise InputError("is stored as one file for each event, but segmenting needs the whole video")
                videos[take.id], self._fields[take.id] = footage.media(take)[0], take.fields
            except InputError as error:
                skipped.append(Skipped(take.id, str(error)))
        return videos, skipped

    def _plan(self, segmenter: PromptedSegmenter, videos: Mapping[str, Media]) -> Results:
        """Each video's length and questions."""
        lengths, failed = Stage(self._out, "timing").run_alone(videos, media_seconds, self._stage.file_key)
        return Results({id: (end, segmenter.questions(videos[id], end)) for id, end in lengths.items()}, failed)

    def _ask(self, segmenter: PromptedSegmenter, options: Mapping[str, Any]) -> Results | None:
        planned, failed = self._plan(segmenter, share(self._videos))
        questions = [question for _, asked in planned.values() for question in asked]
        outcomes = iter(ask_all(segmenter.model, questions, self._stage.answers, title="Segmenting", **options))
        done = {}
        for id, (seconds, asked) in planned.items():
            try:
                done[id] = seconds, *segmenter.conclude(seconds, list(islice(outcomes, len(asked))))
            except InputError as error:
                failed.append(Skipped(id, str(error)))
        return self._stage.gather(self._videos, Results(done, failed), self._stage.file_key)

    def _take(self, id: str, seconds: float, boundaries: list[float], explanations: list[str | None]) -> Take:
        by = by_model(self._segmenter.name)
        edges = [0.0, *(time for time in boundaries if time < seconds), seconds]
        take = cut_take(id, edges, by, {**self._fields.get(id, {}), "duration": seconds})
        for index, text in enumerate(explanations):
            take = with_event_labels(take, index, {EXPLANATION: text}, by) if text else take
        return take
