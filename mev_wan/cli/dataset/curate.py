"""Filter raw footage by its statistics and, optionally, by a model's triage."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from mev_wan.annotation.curating.limits import Limits
from mev_wan.annotation.curating.run import Curation
from mev_wan.annotation.stage import own_device
from mev_wan.cli.options import add_device_option
from mev_wan.cli.vlm_options import SPECS, add_vlm_options, ask_options, model_from
from mev_wan.errors import InputError

SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("footage", type=Path, metavar="FOOTAGE", help="a folder of videos")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the kept videos; reports go beside it")
    threads = min(8, os.cpu_count() or 1)
    parser.add_argument(
        "--threads", type=int, default=threads, metavar="N", help=f"videos at once (default: {threads})"
    )
    group = parser.add_argument_group("statistical filter")
    for limit in fields(Limits):
        flag, meaning = f"--{limit.name.replace('_', '-')}", f"{limit.metadata['help']} (default: {limit.default})"
        group.add_argument(flag, type=float, default=limit.default, metavar="N", help=meaning)
    parser.add_argument("--keep-single", action="store_true", help="keep videos in which the model sees one event")
    add_vlm_options(parser, "--model", required=False, help=f"for purification and triage: {SPECS} (default: none)")
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    limits = Limits(**{limit.name: float(getattr(arguments, limit.name)) for limit in fields(Limits)})
    if not 1 <= arguments.threads <= 256:
        raise InputError(f"--threads must be from 1 to 256, not {arguments.threads}")

    arguments.device = arguments.vlm and own_device(arguments.device)
    model, options = model_from(arguments) if arguments.vlm else None, ask_options(arguments)
    curation = Curation(arguments.footage, arguments.out, limits, model, arguments.keep_single, arguments.threads)
    if arguments.dry_run:
        print(f"{curation.count_calls():,} calls to make")
    elif report := curation.run(**options):
        rejected = [decision for decision in report.videos if decision.rejected_by]
        for number, decision in enumerate(sorted(rejected, key=lambda decision: decision.rejected_by != "reading")):
            if number < SHOWN or decision.rejected_by == "reading":
                print(f"Rejected {decision.video}: {decision.why}")
        for level in report.funnel:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in level.reasons.items())
            print(f"{level.videos:>9,} {level.name}{f' (out: {reasons})' if reasons else ''}")
        if model is None:
            print("Nothing was checked for sensitive content: that takes --model")
        print(f"Kept {report.funnel[-1].videos:,} in {arguments.out}. Every decision is in {curation.reports[1]}")
