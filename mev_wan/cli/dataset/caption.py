"""Caption each video and event with a vision-language model, and write a sheet for people to review."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.captioning.run import Captioner
from mev_wan.annotation.stage import own_device, read_input
from mev_wan.cli.inspect import add_annotation_arguments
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
    out, limits = arguments.out, ask_options(arguments)
    sheet = arguments.sheet or out.parent / f"{out.stem}.review.csv"
    if sheet.resolve() == out.resolve() or sheet.suffix.lower() != ".csv" or sheet.is_dir():
        raise InputError(f"{sheet}: the sheet must be a .csv file of its own")
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    arguments.device = own_device(arguments.device)
    captioner = Captioner(takes, footage, model_from(arguments), out)
    if arguments.dry_run:
        print(f"Would make {captioner.count_calls():,} calls")
    elif done := captioner.run(sheet, **limits):
        print(f"{out}: {len(done.takes):,} takes, model-labelled from {done.answers:,} answers")
        if done.checks:
            print("Camera labels against optical flow:", ", ".join(f"{name} {n:,}" for name, n in done.checks.items()))
        if not done.sheet_written:
            print(f"{sheet} has been edited, and is left as it is; --sheet names a fresh one")
        print(f"Correct {sheet}, then run: mev-wan dataset review {out} {sheet}")
