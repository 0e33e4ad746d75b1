"""Filter raw footage by its statistics and, optionally, by a model's triage."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.curating.measures import Limits
from mev_wan.annotation.curating.run import curate
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_device_option
from mev_wan.cli.vlm_options import SPECS, add_vlm_options, ask_options, model_from
from mev_wan.errors import InputError, checked


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("footage", type=Path, metavar="FOOTAGE", help="a folder of videos")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the kept videos; reports go beside it")
    threads = min(8, os.cpu_count() or 1)
    parser.add_argument(
        "--threads", type=int, default=threads, metavar="N", help=f"videos at once (default: {threads})"
    )
    group = parser.add_argument_group("statistical filter")
    for name, limit in Limits.model_fields.items():
        flag, meaning = f"--{name.replace('_', '-')}", f"{limit.description} (default: {limit.default})"
        group.add_argument(flag, type=float, default=limit.default, metavar="N", help=meaning)
    parser.add_argument("--keep-single", action="store_true", help="keep videos in which the model sees one event")
    add_vlm_options(parser, "--model", required=False, help=f"for purification and triage: {SPECS} (default: none)")
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    limits = checked(Limits, vars(arguments))
    if not 1 <= arguments.threads <= 256:
        raise InputError(f"--threads must be from 1 to 256, not {arguments.threads}")
    model, pace = model_from(arguments) if arguments.vlm else None, ask_options(arguments)
    options = arguments.keep_single, arguments.threads, arguments.dry_run
    print_lines(curate(arguments.footage, arguments.out, limits, model, *options, **pace), arguments.command)
