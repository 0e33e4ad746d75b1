"""The curate stage: raw footage in, the kept videos and a decision on every video out."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from mev_wan.annotation.curating import measures, triage
from mev_wan.annotation.curating.limits import Limits
from mev_wan.annotation.curating.report import PASSED, Decision, Report, count_funnel, draw_funnel, write_sheet
from mev_wan.annotation.marks import LABELLED_BY, by_model, cut_take
from mev_wan.annotation.stage import Results, Stage, share
from mev_wan.annotation.videos import find_videos, media_seconds
from mev_wan.data import Take, write_annotations
from mev_wan.data.video.media import Media
from mev_wan.extras import require
from mev_wan.files.stored import write_stored
from mev_wan.vlm import Answer, Failure, Question, VisionLanguageModel, ask_all, count_unanswered

WHOLE = "the whole video"


class Curation:
    """`run` writes `out`, in which each kept video is one event with no caption yet, and the `reports` beside it."""

    def __init__(
        self,
        footage: Path,
        out: Path,
        limits: Limits | None = None,
        model: VisionLanguageModel | None = None,
        keep_single: bool = False,
        threads: int = 1,
    ) -> None:
        self._out, self._limits, self._model = out, limits or Limits(), model
        self._keep_single, self._threads = keep_single, threads
        self._videos, self._misnamed = find_videos(footage)
        self._measuring = Stage(out, "measuring", {"version": measures.VERSION}, kind="curate")
        self.reports = [out.with_suffix(suffix) for suffix in (".report.json", ".report.csv", ".funnel.png")]
        self._measuring.check(out, *self.reports)
        require("scenedetect", "annotate")

    def count_calls(self) -> int:
        """Runs the statistical filter, which decides what the model is asked."""
        questions = list(self._questions(self._filter(self._videos)).values())
        return count_unanswered(self._model, questions, self._measuring.answers) if self._model else 0

    def run(self, **ask_options: Any) -> Report | None:
        """None on a rank that finished before the others."""
        decisions = self._filter(share(self._videos))
        if self._model:
            asked = self._questions(decisions)
            outcomes = ask_all(self._model, [*asked.values()], self._measuring.answers, title="Triage", **ask_options)
            for name, outcome in zip(asked, outcomes, strict=True):
                self._judge(decisions[name], outcome)

        model = self._model and [self._model.name, self._model.settings(), triage.PROMPT, self._keep_single]
        stage = Stage(self._out, "verdicts", {"version": measures.VERSION, "limits": self._limits, "model": model})
        own = Results({name: found.model_dump() for name, found in decisions.items()}, [])
        if not (results := stage.gather(self._videos, own, stage.file_key)):
            return None
        every = [Decision(**decision) for decision in results.done.values()]
        return self._write(every + [_unreadable(*skipped) for skipped in results.failed + self._misnamed])

    def _questions(self, decisions: Mapping[str, Decision]) -> dict[str, Question]:
        passed = (name for name, decision in decisions.items() if not decision.rejected_by)
        return {name: Question(triage.PROMPT, triage.Triage, self._videos[name], triage.FPS) for name in passed}

    def _filter(self, videos: Mapping[str, Media]) -> dict[str, Decision]:
        # Raw footage runs to hours, and its length costs no decoding.
        lengths = Stage(self._out, "timing").run_alone(videos, media_seconds, self._measuring.file_key, self._threads)
        decisions = {
            name: Decision(video=name, rejected_by="statistics", reasons=self._limits.length_faults(seconds))
            for name, seconds in lengths.done.items()
            if seconds > self._limits.max_seconds
        }
        rest = {name: videos[name] for name in lengths.done if name not in decisions}
        measure = partial(measures.measure, stopping=self._measuring.stopping)
        results = self._measuring.run_alone(rest, measure, self._measuring.file_key, self._threads)
        decisions |= {name: _unreadable(name, reason) for name, reason in lengths.failed + results.failed}
        for name, result in results.done.items():
            faults = self._limits.faults(found := measures.Measures(**result))
            decisions[name] = Decision(
                video=name, rejected_by="statistics" if faults else None, reasons=faults, measures=found
            )
        return decisions

    def _judge(self, decision: Decision, outcome: Answer | Failure) -> None:
        if isinstance(outcome, Failure):
            decision.rejected_by, decision.reasons = "answer", {"no answer": str(outcome)}
            return
        decision.triage = answer = outcome.value
        if answer.sensitive or answer.status == "unusable":
            decision.rejected_by = "purification"
            decision.reasons = {"sensitive" if answer.sensitive else "unusable": answer.seen}
        elif answer.status == "single" and not self._keep_single:
            decision.rejected_by, decision.reasons = "triage", {"one event": answer.seen}

    def _write(self, decisions: list[Decision]) -> Report:
        decisions.sort(key=lambda decision: decision.video)
        gates = list(PASSED)[: 2 if not self._model else 4 if self._keep_single else 5]
        limits = {name: value if math.isfinite(value) else None for name, value in asdict(self._limits).items()}
        name = self._model.name if self._model else None
        report = Report(limits=limits, model=name, funnel=count_funnel(decisions, gates), videos=decisions)
        stage, (stored, sheet, picture) = self._measuring, self.reports
        stage.write(self._out, write_annotations, [_take(one, name) for one in decisions if not one.rejected_by])
        stage.write(stored, write_stored, report)
        stage.write(sheet, write_sheet, report)
        stage.write(picture, draw_funnel, report.funnel)
        return report


def _unreadable(name: str, reason: str) -> Decision:
    return Decision(video=name, rejected_by="reading", reasons={"unreadable": reason})


def _take(decision: Decision, model: str | None) -> Take:
    assert decision.measures is not None
    fields: dict[str, Any] = {"duration": decision.measures.seconds, "measures": decision.measures.model_dump()}
    if decision.triage and model:
        fields |= {"triage": decision.triage.status, LABELLED_BY: {"triage": by_model(model)}}
    return cut_take(decision.video, [0.0, max(decision.measures.seconds, 1e-3)], WHOLE, fields)
