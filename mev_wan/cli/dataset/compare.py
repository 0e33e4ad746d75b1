"""Score segmenters' events against a reference, beside uniform boundaries."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.segmenting.compare import draw, line_up, score
from mev_wan.annotation.stage import read_input
from mev_wan.cli.inspect import check_plot_name
from mev_wan.cli.options import add_time_unit_option
from mev_wan.cli.tables import print_table
from mev_wan.data.annotations.statistics import save


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, metavar="REFERENCE", help="annotations in any known format")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="each one segmenter's annotations")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the first videos' events")
    add_time_unit_option(parser)


def run(arguments: Namespace) -> None:
    check_plot_name(arguments.plot)
    takes = {str(path): read_input(path, arguments.time_unit) for path in arguments.files}
    reference, segmenters = line_up(read_input(arguments.reference, arguments.time_unit), takes)
    scores = {name: score(reference, name, videos) for name, videos in segmenters.items()}
    if arguments.json:
        print(json.dumps({"videos": len(reference), "scores": scores}, indent=1))
    else:
        rows = [(name, *(f"{row[name]:.3f}" for row in scores.values())) for name in next(iter(scores.values()))]
        print_table((f"Videos: {len(reference):,}", *scores), rows)
    if arguments.plot:
        save(draw(reference, segmenters), arguments.plot)
