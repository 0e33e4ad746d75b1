"""Assign videos to the train, validation and test sets."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.inspect import add_annotation_arguments, read_takes
from mev_wan.cli.messages import show_list
from mev_wan.data import Footage, read_exclusions, update_splits
from mev_wan.data.splits import refuse_unmatched, split_shares
from mev_wan.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the manifest; one there is extended")
    parser.add_argument("--videos", type=Path, metavar="DIR", help="hash these files, to keep copies together")
    parser.add_argument("--exclude", type=Path, metavar="FILE", help="ids or hashes of videos to withdraw, one a line")
    parser.add_argument("--restore", type=Path, metavar="FILE", help="the same, of withdrawn videos to bring back")
    shares = ("TRAIN", "VALIDATION", "TEST")
    parser.add_argument("--fractions", type=float, nargs=3, metavar=shares, help="default: the manifest's, or 78 2 20")
    parser.add_argument("--seed", type=int, help="default: the manifest's, or 0")


def run(arguments: Namespace) -> None:
    fractions = arguments.fractions and split_shares(arguments.fractions)  # before the slow hashing
    excluded, restored = (read_exclusions(file) if file else set() for file in (arguments.exclude, arguments.restore))
    takes, _ = read_takes(arguments, "marked")
    hashes, unread = Footage(arguments.videos).fingerprints(takes) if arguments.videos else ({}, [])
    faults = [f"take {skip}" for skip in unread if skip.place not in excluded]
    if faults and not hashes:
        raise InputError(f"none of the videos can be read. The first fault: {faults[0]}")
    show_list("Split without hashing their video", faults)

    unmatched: list[str] = []
    options = {"fractions": fractions, "seed": arguments.seed, "restored": restored, "on_unmatched": unmatched.append}
    splits = update_splits(arguments.out, takes, hashes, excluded, **options)
    print(f"{arguments.out}: {', '.join(f'{count:,} {name}' for name, count in splits.counts().items())}")
    if withdrawn := sum(take.id not in splits for take in takes):
        print(f"Excluded {withdrawn:,} of {len(takes):,} takes, until --restore names them")
    refuse_unmatched(unmatched)
