"""The report: a folder with the statistics and one page of scores and videos, which needs no network."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.methods import Method
from mev_wan.evaluation.protocol.scoring import label
from mev_wan.evaluation.report.cases import line_up
from mev_wan.evaluation.report.media import Source, drop_unused_copies, gather_videos
from mev_wan.evaluation.statistics.comparison import BREAKDOWNS, Comparison, compare
from mev_wan.evaluation.statistics.intervals import MIN_PROMPTS, Bootstrap
from mev_wan.files.atomic import write_text
from mev_wan.files.stored import read_stored, write_stored

PAGE, STATISTICS = "index.html", "statistics.json"
MEANINGS = {
    "eea": "events that happen",
    "eoa": "pairs in the right order",
    "tga": "events on time",
    "btc": "smooth transitions",
    "right_frames": "that show the right event",
}


def write_report(
    out: Path, methods: Sequence[Method], title: str = "MEV-Eval", lead: str = "", bootstrap: Bootstrap | None = None
) -> tuple[Comparison, dict[Path, Source]]:
    """An earlier report in `out` is replaced. Returns the statistics, and what became of each video."""
    _refuse_other_work(out)
    comparison = compare(methods, bootstrap)
    sources = gather_videos((result.video for method in methods for result in method.results), out)
    ends = [
        abs(end or 0) for d in comparison.differences for e in d.scores.values() for end in (e.value, e.low, e.high)
    ]
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["label"] = label
    environment.globals.update(
        title=title,
        lead=lead,
        statistics=comparison,
        names=list(comparison.methods),
        reach=max([0.05, *ends]),
        cases=line_up(methods),
        seeds_differ=len({result.seed for method in methods for result in method.results}) > 1,
        sources=sources,
        meanings=MEANINGS,
        breakdown_titles=BREAKDOWNS,
        min_prompts=MIN_PROMPTS,
    )
    page = environment.get_template("page.html").render()
    write_stored(out / STATISTICS, comparison)  # first, since it marks the folder as a report's
    write_text(out / PAGE, printable(page))
    drop_unused_copies(sources.values(), out)
    return comparison, sources


def _refuse_other_work(out: Path) -> None:
    if taken := [name for name in (PAGE, STATISTICS) if (out / name).exists()]:
        try:
            read_stored(out / STATISTICS, Comparison)
        except InputError:
            raise InputError(f"{out / taken[0]}: is not part of an earlier report; choose another --out") from None
