"""Find copies of one video in different splits, and move the pairs that you confirm to one side."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.audit.run import audit
from mev_wan.annotation.audit.search import THRESHOLD, audit_encoder
from mev_wan.annotation.stage import read_input
from mev_wan.cli.inspect import add_annotation_arguments
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_device_option
from mev_wan.data import Footage
from mev_wan.runtime import Ranks


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--videos", required=True, type=Path, metavar="DIR", help="the footage")
    parser.add_argument("--split", required=True, type=Path, metavar="FILE", help="the manifest, which may be changed")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for pairs.html and pairs.csv")
    least = f"the least cosine between two frames (default: {THRESHOLD})"
    parser.add_argument("--threshold", type=float, default=THRESHOLD, help=least)
    parser.add_argument("--encoder", metavar="REPO|DIR", help="default: facebook/dinov2-small")
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    encoder = audit_encoder(arguments.encoder, Ranks.from_environment().device(arguments.device))
    print_lines(audit(takes, footage, arguments.split, arguments.out, encoder, arguments.threshold), arguments.command)
