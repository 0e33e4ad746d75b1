"""Keep the event boundaries that most annotators agree on."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.segmenting.merge import merge
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_time_unit_option


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="each one annotator's file or folder")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the consensus")
    parser.add_argument("--tolerance", type=float, default=0.5, metavar="SECONDS", help="for agreeing (default: 0.5)")
    meaning = "where too few mark a boundary: merge its segments (the default), or filter the video out"
    parser.add_argument("--disputed", choices=("merge", "filter"), default="merge", help=meaning)
    add_time_unit_option(parser)


def run(arguments: Namespace) -> None:
    options = arguments.tolerance, arguments.disputed == "filter", arguments.time_unit
    print_lines(merge(arguments.files, arguments.out, *options), arguments.command)
