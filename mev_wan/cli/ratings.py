"""Check a judge against people, with a blind rating sheet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.evaluation_options import add_method_options, add_subcommands, methods_from
from mev_wan.errors import InputError
from mev_wan.evaluation.methods import named_sources, read_methods
from mev_wan.evaluation.protocol.scoring import label
from mev_wan.evaluation.ratings.agreement import agreement, judge_answers
from mev_wan.evaluation.ratings.sheet import SHEET, Key, read_filled, write_sheet
from mev_wan.evaluation.statistics.intervals import Bootstrap
from mev_wan.files.stored import read_stored, write_stored


def add_arguments(parser: ArgumentParser) -> None:
    sheet, agree = add_subcommands(parser, _sheet, _agree)
    add_method_options(sheet)
    sheet.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, to send to each rater")
    sheet.add_argument("--key", type=Path, metavar="FILE", help="a new file, to keep (default: DIR.key.json)")
    sheet.add_argument("--prompts", type=int, default=128, metavar="N", help="how many to draw (default: 128)")
    sheet.add_argument("--seed", type=int, default=0, help="of the draw and the shuffle (default: 0)")

    agree.add_argument("sheets", nargs="+", metavar="[NAME=]SHEET", help="a filled CSV file for each rater")
    agree.add_argument("--key", required=True, type=Path, metavar="FILE", help="the key that `sheet` wrote")
    agree.add_argument("--results", nargs="+", default=[], metavar="NAME=RESULTS", help="the same videos, judged again")
    agree.add_argument("--out", type=Path, metavar="FILE", help="a new JSON file for the figures")
    agree.add_argument("--seed", type=int, default=0, help="of the bootstrap (default: 0)")


def _sheet(arguments: Namespace) -> None:
    """Write the judge's questions for shuffled, nameless videos."""
    methods, key_file = methods_from(arguments), arguments.key or Path(f"{arguments.out.resolve()}.key.json")
    key = write_sheet(methods, arguments.out, key_file, arguments.prompts, arguments.seed)
    total = len({result.prompt_key for method in methods for result in method.results})
    drawn = f"{len(key.videos) // len(methods):,} of {total:,} prompts, drawn from those judged for every method"
    print(f"Wrote {arguments.out / SHEET}: {len(key.items()):,} questions on {len(key.videos):,} videos, for {drawn}")
    print(f"Send {arguments.out} to each rater. Keep {key_file} to yourself: it names the methods")


def _agree(arguments: Namespace) -> None:
    """Read filled sheets, and give kappa and rank correlation."""
    if arguments.out and arguments.out.exists():
        raise InputError(f"{arguments.out}: it exists; choose another --out")
    key = read_stored(arguments.key, Key)
    people = {name: read_filled(path, key) for name, path in named_sources(arguments.sheets).items()}
    judge = judge_answers(key, read_methods(named_sources(arguments.results)))
    found = agreement(key, people, judge, Bootstrap(arguments.seed))
    for pair in found.pairs:
        print(" and ".join(pair.raters))
        print(f"{'questions':>16}{'same':>7}  {'kappa':<24}{'videos':>7}  rank correlation")
        for name, one in pair.metrics.items():
            same = "–" if one.same is None else f"{one.same:.0%}"
            units = f"{one.questions:>11,}{same:>7}  {one.kappa.text():<24}"
            print(f"  {label(name)}{units}{one.videos:>7,}  {one.spearman.text()}")
    for name, count in found.unanswered.items():
        if count:
            print(f"{name} left {count:,} of {found.questions:,} questions unanswered")
    if arguments.out:
        write_stored(arguments.out, found)
