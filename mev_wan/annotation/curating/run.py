"""The curate stage: raw footage in, the kept videos and a decision on every video out."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mev_wan.annotation.curating import report
from mev_wan.annotation.curating.measures import VERSION, Limits, Measures, measure
from mev_wan.annotation.curating.report import PASSED, TRIAGE_FPS, TRIAGE_PROMPT, Decision, Gate, Report, Triage
from mev_wan.annotation.marks import LABELLED_BY, by_model, cut_take
from mev_wan.annotation.stage import Results, Stage, share
from mev_wan.annotation.videos import find_videos, media_seconds
from mev_wan.data import Take, write_annotations
from mev_wan.data.video.media import Media
from mev_wan.extras import require
from mev_wan.files.stored import write_stored
from mev_wan.vlm import Question, VisionLanguageModel, ask_all, count_unanswered

WHOLE = "the whole video"


def curate(
    footage: Path,
    out: Path,
    limits: Limits,
    model: VisionLanguageModel | None,
    keep_single: bool,
    threads: int,
    dry_run: bool,
    **pace: Any,
) -> list[str]:
    """Write `out`, in which each kept video is one event with no caption yet, and the reports beside it."""
    videos, misnamed = find_videos(footage)
    stage = Stage(out, "measuring", {"version": VERSION}, kind="curate")
    stored, sheet, picture = (out.parent / f"{out.stem}.{end}" for end in ("report.json", "report.csv", "funnel.png"))
    stage.check(out, stored, sheet, picture)
    require("scenedetect", "annotate")

    decisions = _filter(videos if dry_run else share(videos), limits, stage, threads)
    passed = [decision for decision in decisions if not decision.rejected_by]
    questions = [Question(TRIAGE_PROMPT, Triage, videos[decision.video], TRIAGE_FPS) for decision in passed]
    if dry_run:
        return [f"{count_unanswered(model, questions, stage.answers) if model else 0:,} calls to make"]
    if model:
        for one, outcome in zip(passed, ask_all(model, questions, stage.answers, title="Triage", **pace), strict=True):
            one.judge(outcome, keep_single)

    judge = model and [model.name, model.settings(), TRIAGE_PROMPT, keep_single]
    verdicts = Stage(out, "verdicts", {"version": VERSION, "limits": limits, "model": judge})
    own = Results({decision.video: decision.model_dump() for decision in decisions}, [])
    if not (results := verdicts.gather(videos, own, stage.file_key)):
        return []
    decisions = [Decision(**decision) for decision in results.done.values()]
    decisions += [_unreadable(*skipped) for skipped in results.failed + misnamed]
    decisions.sort(key=lambda decision: decision.video)
    funnel = report.count_funnel(decisions, list(PASSED)[: 2 if not model else 4 if keep_single else 5])
    finite = {name: value if math.isfinite(value) else None for name, value in limits}
    name = model.name if model else None
    stage.write(out, write_annotations, [_take(one, name) for one in decisions if not one.rejected_by])
    stage.write(stored, write_stored, Report(limits=finite, model=name, funnel=funnel, videos=decisions))
    stage.write(sheet, report.write_sheet, decisions)
    stage.write(picture, report.draw_funnel, funnel)
    unchecked = [] if model else ["Nothing was checked for sensitive content: that takes `model`"]
    kept = f"Kept {funnel[-1].videos:,} in {out}. Every decision is in {sheet}"
    return [*report.describe(decisions, funnel), *unchecked, kept]


def _filter(videos: Mapping[str, Media], limits: Limits, stage: Stage, threads: int) -> list[Decision]:
    """Lengths are checked first, without decoding, so that an hours-long video is rejected cheaply."""
    lengths = Stage(stage.out, "timing").run_alone(videos, media_seconds, stage.file_key, threads)
    short = {name: videos[name] for name, seconds in lengths.done.items() if seconds <= limits.max_seconds}
    results = stage.run_alone(short, partial(measure, stopping=stage.stopping), stage.file_key, threads)
    decisions = [_unreadable(*skipped) for skipped in lengths.failed + results.failed]
    for name in lengths.done.keys() - short.keys():
        faults = limits.length_faults(lengths.done[name])
        decisions.append(Decision(video=name, rejected_by="statistics", reasons=faults))
    for name, result in results.done.items():
        faults = limits.faults(found := Measures(**result))
        gate: Gate | None = "statistics" if faults else None
        decisions.append(Decision(video=name, rejected_by=gate, reasons=faults, measures=found))
    return decisions


def _unreadable(name: str, reason: str) -> Decision:
    return Decision(video=name, rejected_by="reading", reasons={"unreadable": reason})


def _take(decision: Decision, model: str | None) -> Take:
    assert decision.measures is not None
    fields: dict[str, Any] = {"duration": decision.measures.seconds, "measures": decision.measures.model_dump()}
    if decision.triage and model:
        fields |= {"triage": decision.triage.status, LABELLED_BY: {"triage": by_model(model)}}
    return cut_take(decision.video, [0.0, max(decision.measures.seconds, 1e-3)], WHOLE, fields)
