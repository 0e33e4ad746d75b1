"""Find copies of one video in different splits, and move the pairs that you confirm to one side."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.audit.run import PAGE, SHEET, audit
from mev_wan.annotation.audit.search import THRESHOLD, audit_encoder
from mev_wan.annotation.stage import own_device, read_input
from mev_wan.cli.inspect import add_annotation_arguments
from mev_wan.cli.options import add_device_option
from mev_wan.data import Footage


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--videos", required=True, type=Path, metavar="DIR", help="the footage")
    parser.add_argument("--split", required=True, type=Path, metavar="FILE", help="the manifest, which may be changed")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for pairs.html and pairs.csv")
    parser.add_argument("--threshold", type=float, help="the least cosine between two frames (default: 0.7)")
    parser.add_argument("--encoder", metavar="REPO|DIR", help="default: facebook/dinov2-small")
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    encoder = audit_encoder(arguments.encoder, own_device(arguments.device))
    threshold = THRESHOLD if arguments.threshold is None else arguments.threshold
    if not (found := audit(takes, footage, arguments.split, arguments.out, encoder, threshold)):
        return
    for id, (before, after) in found.moved.items():
        print(f"Moved {id} from {before} to {after}")
    print(f"Compared {found.frames:,} frames of {found.videos:,} videos")
    print(f"Pairs to review: {len(found.pairs):,}. Other pairs, within one split: {found.within:,}")
    if found.pairs:
        print(f"Look at {arguments.out / PAGE}, answer in {arguments.out / SHEET}, and run this command again")
