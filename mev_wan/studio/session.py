"""A loaded model at work on a folder: what it can do, what a draft would make, and the queue of videos."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

from mev_wan.errors import InputError
from mev_wan.generation.generate import generate, plan_jobs
from mev_wan.generation.options import FOR_LOADING, Runtime, generation_options
from mev_wan.generation.plan import Planner
from mev_wan.models.given import Given
from mev_wan.models.pieces import Kept, gaps
from mev_wan.models.sampling import timing_remarks
from mev_wan.models.settings import settle
from mev_wan.models.vocabulary import known_words
from mev_wan.options import pick
from mev_wan.progress import Progress
from mev_wan.studio.folder import Folder
from mev_wan.timeline import Event, Timeline

MAX_SEEDS = 8  # that play side by side


@dataclass
class Job:
    draft: Mapping[str, Any]
    finished: threading.Event = field(default_factory=threading.Event)
    error: str | None = None
    share: float | None = None  # of its steps that are done; None while it waits its turn
    videos: list[Path] = field(default_factory=list)
    cancelled: bool = False

    def note(self, progress: Progress) -> None:
        self.share = progress.done / max(1, progress.total)
        if progress.video is not None:
            self.videos.append(progress.video)
        elif self.cancelled:
            raise InputError("cancelled")


class Session:
    """A draft, which the page sends, holds a `timeline` and `seeds`, and perhaps `from_video` and `redo`."""

    def __init__(self, folder: Folder, options: Mapping[str, Any]) -> None:
        """`options` are as `generation_options` returns them. They are checked before the model loads."""
        self.folder, self.planner, typical = folder, Planner.of(options), None
        self.settings = settle(self.planner.model, [], options, self.planner.model.defaults)
        self.sampling = self.settings.sampling
        timeline = Timeline("", [Event("a", 0, self.sampling.num_frames / self.sampling.fps)])  # to plan memory by
        with suppress(InputError):  # an image-to-video model refuses it
            typical = self.planner.job(timeline, folder.new_video(), "a video", options)

        from mev_wan.generation.load import load_setup

        pipe = load_setup(self.planner.setup, Runtime(**pick(Runtime, options)), typical)
        self.keywords = {key: value for key, value in options.items() if key not in FOR_LOADING} | {"model": pipe}
        self.jobs: dict[str, Job] = {}
        self._waiting: SimpleQueue[Job] = SimpleQueue()

    def describe(self) -> dict[str, Any]:
        def refusal(*pictures: int, references: bool = False, **given: Any) -> str | None:
            try:
                Given(**given).check(self.planner.model, self.settings, [*pictures], references)
            except InputError as error:
                return str(error)
            return None

        last = self.sampling.num_frames - 1
        both = refusal(0, last)  # some models take a picture at one end only with one at the other
        refusals = {"first": both and refusal(0), "middle": refusal(1), "last": both and refusal(last)}
        refusals |= {"edit": refusal(video="a video", kept=(Kept(0, 1),)), "references": refusal(references=True)}
        return {
            "model": self.planner.model.name,
            "sampling": self.sampling.model_dump(),
            "words": known_words(self.planner.tokenizer),
            "refusals": refusals,
            "folder": str(self.folder.root),
            "loras": self.folder.loras(),
            "takes": list(self.folder.takes()),
        }

    def _arguments(self, draft: Mapping[str, Any]) -> tuple[Timeline, dict[str, Any]]:
        keywords = generation_options({key: draft.get(key) for key in ("seeds", "from_video", "redo")})
        if len(seeds := keywords.pop("seeds", [0])) > MAX_SEEDS:
            raise InputError(f"`seeds` may hold at most {MAX_SEEDS} here, as they play side by side")
        keywords |= {"seeds": seeds} if len(seeds) > 1 else {"seed": seeds[0]}
        if "from_video" in keywords:
            source = self.folder.source(keywords["from_video"], self.planner.setup)
            keywords |= {"from_video": source, "keep_pictures": False}
        return self.folder.timeline(draft.get("timeline")), self.keywords | keywords

    def plan(self, draft: Mapping[str, Any]) -> dict[str, Any]:
        """The spans, in the timeline's seconds, that would be copied (with their shifts) and made."""
        timeline, keywords = self._arguments(draft)
        request = plan_jobs([timeline], self.folder.new_video(), generation_options(keywords))[0].request
        sampling, stride = request.settings.sampling, self.planner.model.grid.frame_stride
        frame = timeline.duration / sampling.num_frames
        return {
            "kept": [[number * frame for number in run] for run in request.kept],
            "made": [[gap.start * frame, gap.stop * frame] for gap in gaps(request.kept, sampling.num_frames)],
            "remarks": [*request.settings.remarks, *timing_remarks(timeline, sampling, stride)],
        }

    def start(self, draft: Mapping[str, Any]) -> str:
        """Queue the draft. Only the tab that asked learns the key."""
        job = self.jobs[key := uuid4().hex] = Job(draft)
        self._waiting.put(job)
        return key

    def run_next(self, timeout: float) -> None:
        """Make the next job's videos, if one comes in time."""
        try:
            job = self._waiting.get(timeout=timeout)
        except Empty:
            return
        try:
            job.note(Progress("denoising", 0, 1))
            timeline, keywords = self._arguments(job.draft)
            generate(timeline, self.folder.new_video(), progress=job.note, **keywords)
        except Exception as error:  # the page shows it, and the studio goes on
            job.error = str(error) or repr(error)
        job.finished.set()
