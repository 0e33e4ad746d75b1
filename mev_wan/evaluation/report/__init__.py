"""The report: a folder with the statistics and one page of scores and videos, which needs no network."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.protocol.scoring import METRICS, label
from mev_wan.evaluation.report.cases import line_up, telling_case
from mev_wan.evaluation.report.media import Source, drop_unused_copies, gather_videos
from mev_wan.evaluation.report.verdict import MEANINGS, best_method, leader, significance, verdict
from mev_wan.evaluation.statistics.comparison import BREAKDOWNS, Comparison, compare
from mev_wan.evaluation.statistics.intervals import MIN_PROMPTS, Bootstrap
from mev_wan.files.atomic import write_text
from mev_wan.files.stored import read_stored, write_stored
from mev_wan.timeline import Timeline

PAGE, STATISTICS = "index.html", "statistics.json"


class Clip(NamedTuple):
    """A video over its timeline, which is scaled to fill it. `marked` outlines some of the timeline's seconds."""

    label: str
    video: Path
    timeline: Timeline
    marked: tuple[float, float] | None = None


class Strip(NamedTuple):
    """Videos that are not judged, shown side by side under a title, and played in step."""

    title: str
    clips: Sequence[Clip]
    note: str = ""


def write_report(
    out: Path,
    methods: Sequence[Method],
    title: str = "MEV-Eval",
    lead: str = "",
    bootstrap: Bootstrap | None = None,
    extras: Sequence[Strip] = (),
) -> tuple[Comparison, dict[Path, Source]]:
    """An earlier report in `out` is replaced. Returns the statistics, and what became of each video.

    `lead` is a paragraph under the opening case. `extras` follow the scores, such as
    `[Strip("A retake", [Clip("Before", first, timeline), Clip("After", second, changed, marked=(1.0, 2.0))])]`.
    """
    check_report_folder(out)
    comparison, cases, names = compare(methods, bootstrap), line_up(methods), [method.name for method in methods]
    videos = [result.video for method in methods for result in method.results]
    sources = gather_videos([*videos, *(clip.video for strip in extras for clip in strip.clips)], out)
    playable, first = {video for video, source in sources.items() if source.url}, names.index(leader(comparison))
    differences = [estimate for pair in comparison.differences for estimate in pair.scores.values()]
    ends = [abs(end or 0) for one in differences for end in (one.value, one.low, one.high)]
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(label=label, significance=significance)
    environment.globals.update(
        title=title,
        lead=lead,
        verdict_html=verdict(comparison, lambda name: f"<b>{escape(name)}</b>"),
        statistics=comparison,
        best={column: best_method(comparison, column) for column in comparison.columns},
        names=names,
        leader=first,
        reach=max([0.05, *ends]),
        cases=cases,
        opening=telling_case(cases, first, playable),
        extras=extras,
        seeds_differ=len({result.seed for method in methods for result in method.results}) > 1,
        sources=sources,
        metrics=METRICS,
        meanings=MEANINGS,
        breakdown_titles=BREAKDOWNS,
        min_prompts=MIN_PROMPTS,
    )
    page = environment.get_template("page.html").render()
    write_stored(out / STATISTICS, comparison)  # first, since it marks the folder as a report's
    write_text(out / PAGE, printable(page))
    drop_unused_copies(sources.values(), out)
    return comparison, sources


def check_report_folder(out: Path) -> None:
    """Refuse to replace a page that is not an earlier report."""
    if taken := [name for name in (PAGE, STATISTICS) if (out / name).exists()]:
        try:
            read_stored(out / STATISTICS, Comparison)
        except InputError:
            raise InputError(f"{out / taken[0]}: is not part of an earlier report; choose another `out`") from None
