"""Give each event quality scores, and measure how well each length of caption finds its video."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.scoring.retrieval import DEFAULT_JOINT, JointEncoder
from mev_wan.annotation.scoring.run import FPS, score
from mev_wan.annotation.stage import read_input
from mev_wan.cli.inspect import add_annotation_arguments
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_device_option
from mev_wan.data import Footage
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder
from mev_wan.runtime import Ranks


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--videos", required=True, type=Path, metavar="DIR", help="the footage")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the annotations with their scores")
    parser.add_argument("--fps", type=float, default=FPS, help=f"frames a second to score (default: {FPS})")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER, metavar="REPO|DIR", help="default: %(default)s")
    joint = f"an image-text model (default: {DEFAULT_JOINT})"
    parser.add_argument("--retrieval", default=DEFAULT_JOINT, metavar="REPO|DIR|none", help=joint)
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    device = Ranks.from_environment().device(arguments.device)
    encoder = FrameEncoder(arguments.encoder, device)
    joint = None if arguments.retrieval == "none" else JointEncoder(arguments.retrieval, device)
    print_lines(score(takes, footage, arguments.out, encoder, joint, arguments.fps), arguments.command)
