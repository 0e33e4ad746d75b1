"""The decision on each video, from its statistics and a model's triage, and the funnel that they add up to."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pydantic import BaseModel, Field

from mev_wan.annotation.curating.measures import Measures
from mev_wan.annotation.segmenting.prompted import RULE
from mev_wan.files.spreadsheet import write_table
from mev_wan.vlm import Answer, Failure

Gate = Literal["reading", "statistics", "answer", "purification", "triage"]
PASSED: dict[Gate, str] = {
    "reading": "readable",
    "statistics": "pass the statistics",
    "answer": "judged by the model",
    "purification": "usable and not sensitive",
    "triage": "show several events",
}
TRIAGE_FPS = 2
TRIAGE_PROMPT = (
    f"This video is a candidate for a dataset of single takes that show several events. {RULE} Answer in JSON. "
    '"seen" says in one sentence what the video shows. "sensitive" is true if it shows nudity, sexual acts, violence, '
    'gore, hate symbols or readable personal data, and otherwise false. "status" is "unusable" for slides, screen '
    "recordings, split screens, a picture mostly covered by text, or a video in which nothing happens; otherwise it is "
    '"single" for one event and "multiple" for more.'
)


class Triage(BaseModel):
    seen: str = Field(max_length=300)
    sensitive: bool
    status: Literal["single", "multiple", "unusable"]


class Decision(BaseModel):
    video: str
    rejected_by: Gate | None = None
    reasons: dict[str, str] = {}  # each with its detail
    measures: Measures | None = None
    triage: Triage | None = None  # model-labelled

    @property
    def why(self) -> str:
        return "; ".join(f"{reason} ({detail})" for reason, detail in self.reasons.items())

    def judge(self, outcome: Answer | Failure, keep_single: bool) -> None:
        if isinstance(outcome, Failure):
            self.rejected_by, self.reasons = "answer", {"no answer": str(outcome)}
            return
        self.triage = answer = outcome.value
        if answer.sensitive or answer.status == "unusable":
            self.rejected_by = "purification"
            self.reasons = {"sensitive" if answer.sensitive else "unusable": answer.seen}
        elif answer.status == "single" and not keep_single:
            self.rejected_by, self.reasons = "triage", {"one event": answer.seen}


class Level(BaseModel):
    name: str
    videos: int
    reasons: dict[str, int] = {}  # for those lost since the level above; one video may have several


class Report(BaseModel):
    format_version: Literal[1] = 1
    limits: dict[str, float | None]  # None for no limit
    model: str | None
    funnel: list[Level]
    videos: list[Decision]


def count_funnel(decisions: list[Decision], gates: list[Gate]) -> list[Level]:
    levels = [Level(name="found", videos=len(decisions))]
    for gate in gates:
        lost = [decision for decision in decisions if decision.rejected_by == gate]
        reasons = dict(Counter(reason for decision in lost for reason in decision.reasons).most_common())
        levels.append(Level(name=PASSED[gate], videos=levels[-1].videos - len(lost), reasons=reasons))
    return levels


def describe(decisions: list[Decision], funnel: list[Level]) -> Iterator[str]:
    """Lines for the terminal: every unreadable video, the first few other rejections, and the funnel."""
    unreadable = [one for one in decisions if one.rejected_by == "reading"]
    others = [one for one in decisions if one.rejected_by not in (None, "reading")]
    for one in (unreadable + others)[: max(10, len(unreadable))]:
        yield f"Rejected {one.video}: {one.why}"
    for level in funnel:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in level.reasons.items())
        yield f"{level.videos:>9,} {level.name}{f' (out: {reasons})' if reasons else ''}"


def write_sheet(path: Path, decisions: list[Decision]) -> None:
    names, rows = list(Measures.model_fields), []
    for one in decisions:
        found = one.measures.model_dump() if one.measures else {}
        found["cuts"] = " ".join(f"{cut:g}" for cut in found.get("cuts", ()))
        rows.append([one.video, one.rejected_by is None, one.rejected_by, one.why, *map(found.get, names)])
    write_table(path, ["video", "kept", "rejected_by", "reasons", *names], rows)


def draw_funnel(path: Path, funnel: list[Level]) -> None:
    reasons = {reason: count for level in funnel for reason, count in level.reasons.items()}
    figure = Figure(figsize=(10, 1.4 + 0.4 * max(len(funnel), len(reasons))))
    figure.subplots_adjust(left=0.2, right=0.97, top=0.85, bottom=0.15, wspace=0.5)  # a layout engine is slow
    panels = {"Videos": {level.name: level.videos for level in funnel}, "Reasons for rejection": reasons}
    for axes, (title, counts), colour in zip(figure.subplots(1, 2), panels.items(), ("C0", "C1"), strict=True):
        bars = axes.barh(list(counts), list(counts.values()), color=colour, alpha=0.8)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=title, ylim=(max(len(funnel), len(reasons)) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_visible(bool(counts))
    figure.savefig(path, dpi=110)
