"""Caption each video and event with a vision-language model, and write a sheet for people to review."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.captioning.run import caption
from mev_wan.annotation.stage import read_input
from mev_wan.cli.inspect import add_annotation_arguments
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_device_option
from mev_wan.cli.vlm_options import add_vlm_options, ask_options, model_from
from mev_wan.data import Footage
from mev_wan.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--videos", required=True, type=Path, metavar="DIR", help="the footage")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the captioned annotations")
    parser.add_argument("--sheet", type=Path, metavar="FILE.csv", help="default: NAME.review.csv, beside --out")
    add_device_option(parser)
    add_vlm_options(parser, "--model")


def run(arguments: Namespace) -> None:
    out, pace = arguments.out, ask_options(arguments)
    sheet = arguments.sheet or out.parent / f"{out.stem}.review.csv"
    if sheet.resolve() == out.resolve() or sheet.suffix.lower() != ".csv" or sheet.is_dir():
        raise InputError(f"{sheet}: the sheet must be a .csv file of its own")
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    lines = caption(takes, footage, model_from(arguments), out, sheet, arguments.dry_run, **pace)
    print_lines(lines, arguments.command)
