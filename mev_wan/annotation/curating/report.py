"""Each video's decision, and the funnel that the decisions add up to."""

from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mev_wan.annotation.curating.measures import Measures
from mev_wan.annotation.curating.triage import Triage
from mev_wan.files.spreadsheet import write_table

Gate = Literal["reading", "statistics", "answer", "purification", "triage"]
PASSED: dict[Gate, str] = {
    "reading": "readable",
    "statistics": "pass the statistics",
    "answer": "judged by the model",
    "purification": "usable and not sensitive",
    "triage": "show several events",
}


class Decision(BaseModel):
    video: str
    rejected_by: Gate | None = None
    reasons: dict[str, str] = {}  # each with its detail
    measures: Measures | None = None
    triage: Triage | None = None  # model-labelled

    @property
    def why(self) -> str:
        return "; ".join(f"{reason} ({detail})" for reason, detail in self.reasons.items())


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
        reasons = Counter(reason for decision in lost for reason in decision.reasons)
        levels.append(
            Level(name=PASSED[gate], videos=levels[-1].videos - len(lost), reasons=dict(reasons.most_common()))
        )
    return levels


def write_sheet(path: Path, report: Report) -> None:
    names = list(Measures.model_fields)
    rows = []
    for decision in report.videos:
        found = decision.measures.model_dump() if decision.measures else {}
        found["cuts"] = " ".join(f"{cut:g}" for cut in found.get("cuts", ()))
        rows.append(
            [decision.video, decision.rejected_by is None, decision.rejected_by, decision.why, *map(found.get, names)]
        )
    write_table(path, ["video", "kept", "rejected_by", "reasons", *names], rows)


def draw_funnel(path: Path, funnel: list[Level]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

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
