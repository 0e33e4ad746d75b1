"""Putting the four questions to a judge, for each of many videos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.data.video.decoding import video_seconds
from mev_wan.data.video.media import Media
from mev_wan.errors import InputError
from mev_wan.evaluation.judging.rubric import RUBRIC, question_for
from mev_wan.evaluation.protocol.prompts import Asked, Prompt
from mev_wan.evaluation.protocol.videos import check_sidecar
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.evaluation.results.schema import Provenance
from mev_wan.evaluation.results.write import ResultFolder
from mev_wan.files.content import hash_file
from mev_wan.files.locks import locked
from mev_wan.generation.record import SEEN_IN_TRAINING
from mev_wan.progress import track
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel, ask_all, count_unanswered

ANSWERS = "answers"


class Job(NamedTuple):
    video: Path
    prompt: Prompt
    seed: int


class _Step(NamedTuple):
    question: Question | Failure
    about_video: dict[str, Any]  # keys of its result


def judge_videos(
    jobs: Sequence[Job], judge: VisionLanguageModel, out: Path, *, overwrite: bool = False, **limits: Any
) -> list[VideoResult]:
    """A result for each job, in order, and the official files under `out`. `limits` are those of `ask_all`.

    Answers are saved as they arrive, so a rerun asks only about videos that failed, changed or are new.
    """
    with locked(out, "evaluation"):
        folder = ResultFolder(out)
        if not overwrite:
            folder.check_replaceable([job.prompt.record.identity(job.seed) for job in jobs], judge.name)
        plan = _plan(jobs, judge)
        unasked = Provenance(judge=judge.name, rubric=RUBRIC)
        folder.list_as_missing(jobs, unasked)
        questions = [question for question, _ in plan if isinstance(question, Question)]
        outcomes = iter(ask_all(judge, questions, out / ANSWERS, title="Judging", **limits))
        for job, (question, about_video) in zip(jobs, plan, strict=True):
            outcome = next(outcomes) if isinstance(question, Question) else question
            provenance = unasked.model_copy()
            if isinstance(outcome, Answer):
                provenance.model_version, provenance.sampling = outcome.model_version, dict(outcome.sampling)
            answer = outcome.value.model_dump() if isinstance(outcome, Answer) else str(outcome)
            folder.add(*job, provenance, answer, **about_video)
        return folder.save()


def count_calls(jobs: Sequence[Job], judge: VisionLanguageModel, out: Path) -> tuple[int, list[Failure]]:
    """The calls that `judge_videos` would make if none failed, and why any video cannot be read. Writes nothing."""
    plan = [step.question for step in _plan(jobs, judge)]
    questions = [step for step in plan if isinstance(step, Question)]
    return count_unanswered(judge, questions, out / ANSWERS), [step for step in plan if isinstance(step, Failure)]


def _plan(jobs: Sequence[Job], judge: VisionLanguageModel) -> list[_Step]:
    plan = []
    for video, prompt, _ in track(jobs, "Measuring videos", delay=2, leave=False):
        sidecar = check_sidecar(video, Asked(prompt.record.global_caption, prompt.targets))
        try:
            seconds = video_seconds(Media(video))
        except InputError as error:
            plan.append(_Step(Failure("unreadable", str(error)), {}))
        else:
            question = question_for(video, seconds, prompt, pinned=judge.name.startswith("local:"))
            about = {"video_hash": hash_file(video), SEEN_IN_TRAINING: sidecar.get(SEEN_IN_TRAINING) is True}
            plan.append(_Step(question, about))
    return plan
