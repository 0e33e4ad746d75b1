"""Print a dataset's statistics, and draw them."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_time_unit_option
from mev_wan.cli.tables import print_table
from mev_wan.data import UNCAPTIONED, Skipped, Take, read_annotations
from mev_wan.data.annotations.formats.entries import Uncaptioned
from mev_wan.data.annotations.statistics import draw, save, summarise
from mev_wan.errors import InputError

PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with everything that was left out")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the statistics")


def add_annotation_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS", help="a file in any known format, or a folder")
    add_time_unit_option(parser)


def read_takes(arguments: Namespace, uncaptioned: Uncaptioned = False) -> tuple[list[Take], list[Skipped]]:
    """Lists the first few entries that were left out on standard error."""
    source, skipped = arguments.annotations, list[Skipped]()
    if not (takes := read_annotations(source, skipped.append, time_unit=arguments.time_unit, uncaptioned=uncaptioned)):
        raise InputError(f"no event is usable. The first fault: {skipped[0]}")
    show_list("Left out", skipped, "`mev-wan inspect --json`")
    return takes, skipped


def check_plot_name(plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in PICTURES:
        raise InputError(f"{plot}: a plot's name must end in {', '.join(PICTURES)}")


def run(arguments: Namespace) -> None:
    check_plot_name(arguments.plot)
    takes, skipped = read_takes(arguments, "marked")
    summary = summarise(takes)
    if waiting := sum(event.caption == UNCAPTIONED for take in takes for event in take.timeline.events):
        print(f"{waiting:,} events have no caption yet; `mev-wan dataset caption` gives them one", file=sys.stderr)
    if arguments.json:
        print(json.dumps(summary | {"skipped": [skip._asdict() for skip in skipped]}, indent=1))
    else:
        _print_tables(summary)
    if arguments.plot:
        save(draw(takes, summary, arguments.annotations.absolute().name), arguments.plot)


def _print_tables(summary: dict[str, Any]) -> None:
    events = summary["events"]
    length = f"{summary['hours']:,.1f} hours" if summary["hours"] >= 1 else f"{summary['hours'] * 3600:,.0f} seconds"
    print(f"{summary['takes']:,} takes, {events:,} events, {length}")
    print(f"{summary['takes_with_overlaps']:,} takes have overlaps, and {summary['takes_with_gaps']:,} have gaps")
    spreads = {name.replace("_", " "): summary[name] for name in ("video_seconds", "event_seconds", "events_per_video")}
    spreads |= {f"{name} caption words": spread for name, spread in summary["caption_words"].items()}
    rows = [(name, *(f"{value:,.1f}" for value in spread.values())) for name, spread in spreads.items()]
    print_table(("Measure", "mean", "min", "5%", "median", "95%", "max"), rows)
    rows = [(name, f"{count:,}", f"{count / events:.1%}") for name, count in summary["camera_labels"].items()]
    print_table(("Camera label", "events", "share"), rows)
    rows = [(name, f"{flag['events']:,}", f"{flag['share']:.1%}") for name, flag in summary["attributes"].items()]
    print_table(("Attribute", "events", "share"), rows)
    scores = {name: score.values() for name, score in summary["scores"].items()}
    rows = [(name, f"{count:,}", *(f"{value:.4g}" for value in figures)) for name, (count, *figures) in scores.items()]
    print_table(("Score", "events", "mean", "variance within", "between videos"), rows)
