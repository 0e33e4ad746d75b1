"""Putting the four questions to a judge, for each of many videos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.evaluation.judging.rubric import RUBRIC, question_for
from mev_wan.evaluation.protocol.prompts import Prompt
from mev_wan.evaluation.protocol.records import Identity
from mev_wan.evaluation.protocol.videos import check_sidecar
from mev_wan.evaluation.results.read import UNFINISHED, VideoResult
from mev_wan.evaluation.results.schema import Provenance
from mev_wan.evaluation.results.write import check_replaceable, saved_entry, write_failures, write_results
from mev_wan.files.content import hash_file
from mev_wan.files.locks import locked
from mev_wan.generation.record import SEEN_IN_TRAINING
from mev_wan.progress import track
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel, ask_all, count_unanswered

ANSWERS = "answers"


class Job(NamedTuple):
    """One video to judge."""

    video: Path
    prompt: Prompt
    seed: int

    @property
    def identity(self) -> Identity:
        return self.prompt.record.identity(self.seed)


def judge_videos(
    jobs: Sequence[Job], judge: VisionLanguageModel, out: Path, *, overwrite: bool = False, **limits: Any
) -> list[VideoResult]:
    """A result for each job, in order, and the official files under `out`. `limits` are those of `ask_all`.

    Answers are saved as they arrive, so a rerun asks only about videos that failed, changed or are new.
    """
    by_identity: dict[Identity, int] = {}
    for index, job in enumerate(jobs):
        if (first := by_identity.setdefault(job.identity, index)) != index:
            raise InputError(f"{jobs[first].video} and {job.video} are for the same record and seed")
    with locked(out, "evaluation"):
        if not overwrite:
            check_replaceable(out, by_identity, judge.name)
        plan, unasked = _questions(jobs, judge), Provenance(judge=judge.name, rubric=RUBRIC)
        # If the run is killed, readers find its videos listed here, and count those without a result as missing.
        write_failures(out, [saved_entry(out, *job, UNFINISHED, provenance=unasked) for job in jobs])
        questions = [question for question, _ in plan if isinstance(question, Question)]
        outcomes, entries = iter(ask_all(judge, questions, out / ANSWERS, title="Judging", **limits)), {}
        for job, (question, fields) in zip(jobs, plan, strict=True):
            outcome, provenance = next(outcomes) if isinstance(question, Question) else question, unasked.model_copy()
            if isinstance(outcome, Answer):
                provenance.model_version, provenance.sampling = outcome.model_version, dict(outcome.sampling)
            answer = outcome.value.model_dump() if isinstance(outcome, Answer) else str(outcome)
            entries[job.identity] = saved_entry(out, *job, answer, provenance=provenance, **fields)
        return write_results(out, entries)


def count_calls(jobs: Sequence[Job], judge: VisionLanguageModel, out: Path) -> tuple[int, list[Failure]]:
    """The calls that `judge_videos` would make if none failed, and the unreadable videos. Writes nothing."""
    plan = [question for question, _ in _questions(jobs, judge)]
    questions = [step for step in plan if isinstance(step, Question)]
    return count_unanswered(judge, questions, out / ANSWERS), [step for step in plan if isinstance(step, Failure)]


def _questions(jobs: Sequence[Job], judge: VisionLanguageModel) -> list[tuple[Question | Failure, dict[str, Any]]]:
    """For each video, its question (or why it cannot be read) and the fields that its result takes from its files."""
    plan: list[tuple[Question | Failure, dict[str, Any]]] = []
    for video, prompt, _ in track(jobs, "Measuring videos", delay=2, leave=False):
        sidecar = check_sidecar(video, prompt.asked)
        try:
            seconds = video_seconds(Media(video))
        except InputError as error:
            plan.append((Failure("unreadable", str(error)), {}))
        else:
            fields = {"video_hash": hash_file(video), SEEN_IN_TRAINING: sidecar.get(SEEN_IN_TRAINING) is True}
            plan.append((question_for(video, seconds, prompt, pinned=judge.name.startswith("local:")), fields))
    return plan
