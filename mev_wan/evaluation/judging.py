"""Putting the four questions to a judge, for each of many videos."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mev_wan.data.decoding import video_seconds
from mev_wan.data.media import Media
from mev_wan.errors import InputError
from mev_wan.evaluation.prompts import Prompt
from mev_wan.evaluation.result_files import Provenance
from mev_wan.evaluation.result_folder import ResultFolder
from mev_wan.evaluation.results import VideoResult
from mev_wan.evaluation.rubric import RUBRIC, question_for, shortest_event
from mev_wan.locks import locked
from mev_wan.progress import track
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel, ask_all, count_unanswered

ANSWERS = "answers"

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    video: Path
    prompt: Prompt
    seed: int


class _Asking(NamedTuple):
    question: Question
    shortest: float  # seconds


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
        askings = [step for step in plan if isinstance(step, _Asking)]
        outcomes = ask_all(judge, [asking.question for asking in askings], out / ANSWERS, title="Judging", **limits)
        _warn_of_unseen_events(askings, outcomes)

        asked = iter(outcomes)
        for job, step in zip(jobs, plan, strict=True):
            outcome = next(asked) if isinstance(step, _Asking) else step
            provenance = Provenance(judge=judge.name, rubric=RUBRIC)
            if isinstance(outcome, Answer):
                provenance.model_version, provenance.sampling = outcome.model_version, dict(outcome.sampling)
            folder.add(*job, provenance, outcome.value.model_dump() if isinstance(outcome, Answer) else str(outcome))
        return folder.save()


def count_calls(jobs: Sequence[Job], judge: VisionLanguageModel, out: Path) -> tuple[int, list[Failure]]:
    """The calls that `judge_videos` would make if none failed, and why any video cannot be read. Writes nothing."""
    plan = _plan(jobs, judge)
    questions = [step.question for step in plan if isinstance(step, _Asking)]
    return count_unanswered(judge, questions, out / ANSWERS), [step for step in plan if isinstance(step, Failure)]


def _plan(jobs: Sequence[Job], judge: VisionLanguageModel) -> list[_Asking | Failure]:
    plan: list[_Asking | Failure] = []
    for video, prompt, _ in track(jobs, "Measuring videos", delay=2, leave=False):
        try:
            seconds = video_seconds(Media(video))
        except InputError as error:
            plan.append(Failure("unreadable", str(error)))
        else:
            question = question_for(video, seconds, prompt, pinned=judge.name.startswith("local:"))
            plan.append(_Asking(question, shortest_event(prompt, seconds)))
    return plan


def _warn_of_unseen_events(askings: Sequence[_Asking], outcomes: Sequence[Answer | Failure]) -> None:
    sparse = [
        asking.question.video
        for asking, outcome in zip(askings, outcomes, strict=True)
        if isinstance(outcome, Answer) and outcome.sampling.get("fps", asking.question.fps) * asking.shortest < 2
    ]
    if sparse:
        logger.warning(
            "In %d of the videos, such as %s, the shortest event got under two of the frames that the judge saw. "
            "A higher --max-frames may help",
            len(sparse),
            sparse[0],
        )
