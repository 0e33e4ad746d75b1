"""Comparing methods in one go: make each method's videos for a set of prompts, and judge them. A rerun does only what
is missing."""

import gc
import logging
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.errors import InputError, located
from mev_wan.evaluation.judging.judge import Job, count_calls, judge_videos
from mev_wan.evaluation.methods import MAX_METHODS, Method, read_methods
from mev_wan.evaluation.protocol.prompts import Prompt, with_seeds
from mev_wan.evaluation.protocol.records import read_records, records_text, write_records
from mev_wan.evaluation.protocol.videos import UNMATCHED, Unmatched, check_sidecar, match_videos, plan_videos
from mev_wan.evaluation.results.write import check_replaceable
from mev_wan.files.layers import expanded
from mev_wan.files.stored import write_stored
from mev_wan.generation.generate import Listener, run_jobs
from mev_wan.generation.options import COMMAND
from mev_wan.generation.plan import VideoJob
from mev_wan.generation.record import still_to_make
from mev_wan.options import check_options
from mev_wan.vlm import VisionLanguageModel

RECORDS, VIDEOS, RESULTS = "records.json", "videos", "results"
_NAME = re.compile(r"\w([\w .+-]{0,48}[\w+])?")  # it names folders too

logger = logging.getLogger(__name__)


class MethodPlan(NamedTuple):
    jobs: list[Job]  # every video to judge
    unmatched: Unmatched
    options: Mapping[str, Any] = {}
    videos: Sequence[VideoJob] = ()  # empty if another system made them
    unmade: Set[Path] = frozenset()


def method_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Options of `generate`, under one name each, so that `steps` overrides `num_inference_steps`."""
    if taken := sorted(fields.keys() & {"seed", "seeds", "from", "from_video", "resume", "overwrite", "dry_run"}):
        raise InputError(f"{taken[0]}: cannot be set here; it is set for the whole experiment")
    return check_options(fields, COMMAND)


class Experiment:
    """Each method is options of `generate`, over the `shared` ones, or `{"videos": FOLDER}` for another system's.

    Making one checks every method, and writes nothing.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        methods: Mapping[str, Mapping[str, Any]],
        shared: Mapping[str, Any],
        judge: VisionLanguageModel,
        out: Path,
    ) -> None:
        self.prompts, self.judge, self.out, self.overwrite = prompts, judge, out, shared.get("overwrite", False)
        self.records, saved = [prompt.record for prompt in prompts], out / RECORDS
        self.saved = saved.exists() and records_text(read_records(saved)) == records_text(self.records)
        if saved.exists() and not self.saved and not self.overwrite:
            raise InputError(f"{saved}: holds other prompts; choose another `out`, or pass `overwrite=True`")
        if not 1 <= len(methods) <= MAX_METHODS:
            raise InputError(
                f"give 1 to {MAX_METHODS} methods, each with `method` or under methods:, not {len(methods)}"
            )
        self.plans: dict[str, MethodPlan] = {}
        for name, own in methods.items():
            with located(f"method {name}"):
                if not _NAME.fullmatch(name):
                    raise InputError("a name is up to 50 letters, digits, spaces and _ . + -")
                if name.casefold() in map(str.casefold, self.plans):
                    raise InputError("the name is given twice")
                plan = self._match(own) if "videos" in own else self._plan(name, {**shared, **method_options(own)})
                if not self.overwrite:
                    check_replaceable(out / RESULTS / name, [job.identity for job in plan.jobs], judge.name)
                self.plans[name] = plan

    def calls_left(self, name: str) -> int:
        plan = self.plans[name]
        made = [job for job in plan.jobs if job.video not in plan.unmade]
        return count_calls(made, self.judge, self.out / RESULTS / name)[0] + len(plan.unmade)

    def make_videos(self, name: str, progress: Listener | None = None) -> None:
        if not self.saved:
            write_records(self.out / RECORDS, self.records)
        if (plan := self.plans[name]).unmade:
            logger.info("%s: generating", name)
            run_jobs(plan.videos, {**plan.options, "resume": True}, progress)
            gc.collect()  # the pipeline holds cycles, and must leave the GPU before the next model loads

    def judge_videos(self, **limits: Any) -> list[Method]:
        for name, plan in self.plans.items():
            logger.info("%s: judging %d videos", name, len(plan.jobs))
            judge_videos(plan.jobs, self.judge, self.out / RESULTS / name, overwrite=self.overwrite, **limits)
            write_stored(self.out / RESULTS / name / UNMATCHED, plan.unmatched)
        return read_methods({name: self.out / RESULTS / name for name in self.plans})

    def _plan(self, name: str, options: Mapping[str, Any]) -> MethodPlan:
        pairs = with_seeds(self.prompts)
        videos = plan_videos(pairs, self.out / VIDEOS / name, options)
        jobs = [Job(video.target, *pair) for video, pair in zip(videos, pairs, strict=True)]
        unmade = {video.target for video in still_to_make(videos, self.overwrite, resume=True)}
        return MethodPlan(jobs, Unmatched(), options, videos, unmade)

    def _match(self, fields: Mapping[str, Any]) -> MethodPlan:
        if len(fields) > 1 or not isinstance(fields["videos"], str) or not fields["videos"]:
            raise InputError("videos names one folder that is already made, and goes with no other option")
        by_key = {prompt.record.key: prompt for prompt in self.prompts}
        matches, unmatched = match_videos(expanded(fields["videos"]), self.records, required=True)
        jobs = [Job(video, by_key[record.key], seed) for video, record, seed in matches]
        for job in jobs:
            check_sidecar(job.video, job.prompt.asked)
        return MethodPlan(jobs, unmatched)
