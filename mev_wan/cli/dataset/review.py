"""Read corrected review sheets into the annotations, and report how often the model was right."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.captioning.labels import with_reviews
from mev_wan.annotation.captioning.review import apply_sheets
from mev_wan.annotation.stage import Outputs, read_input
from mev_wan.data import write_annotations


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS", help="what `caption` wrote")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="its review sheet, or parts of it")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: ANNOTATIONS itself")
    parser.add_argument("--dry-run", action="store_true", help="report, and change nothing")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: Namespace) -> None:
    out = arguments.out or arguments.annotations
    if not arguments.dry_run:
        Outputs(out).check(out)
    takes, summary = apply_sheets(read_input(arguments.annotations), arguments.sheets)
    if not arguments.dry_run:
        Outputs(out).write(out, write_annotations, with_reviews(takes, out).values())
    if arguments.json:
        print(json.dumps(summary, indent=1))
        return
    reviewed, corrected, added, unreviewed, rate, fields = summary.values()
    print(f"{reviewed:,} of the model's labels reviewed, {unreviewed:,} not; {added:,} missing ones added")
    if not reviewed:
        print("A row counts as reviewed once its value is changed, or it has an x under reviewed")
        return
    print(f"Correction rate: {rate:.1%} ({corrected:,} of {reviewed:,})\n")
    print(f"{'Field':<26}{'reviewed':>9}{'corrected':>11}{'accuracy':>10}")
    for name, field in fields.items():
        print(f"{name:<26}{field['reviewed']:>9,}{field['corrected']:>11,}{field['accuracy']:>10.1%}")
