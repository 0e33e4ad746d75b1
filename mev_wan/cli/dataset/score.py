"""Give each event quality scores, and measure how well each length of caption finds its video."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.scoring.retrieval import DEFAULT_JOINT, JointEncoder
from mev_wan.annotation.scoring.run import FPS, Retrieval, retrieval_path, score
from mev_wan.annotation.stage import own_device, read_input
from mev_wan.cli.inspect import add_annotation_arguments
from mev_wan.cli.options import add_device_option
from mev_wan.data import Footage
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder


def add_arguments(parser: ArgumentParser) -> None:
    add_annotation_arguments(parser)
    parser.add_argument("--videos", required=True, type=Path, metavar="DIR", help="the footage")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the annotations with their scores")
    parser.add_argument("--fps", type=float, help="frames a second for the quality scores (default: 8)")
    parser.add_argument("--encoder", metavar="REPO|DIR", help="for quality (default: facebook/dinov2-small)")
    joint = "an image-text model (default: google/siglip2-base-patch16-224)"
    parser.add_argument("--retrieval", metavar="REPO|DIR|none", help=joint)
    add_device_option(parser)


def run(arguments: Namespace) -> None:
    takes, footage = read_input(arguments.annotations, arguments.time_unit), Footage(arguments.videos)
    device = own_device(arguments.device)
    encoder = FrameEncoder(arguments.encoder or DEFAULT_ENCODER, device)
    joint = None if arguments.retrieval == "none" else JointEncoder(arguments.retrieval or DEFAULT_JOINT, device)
    if not (
        done := score(takes, footage, arguments.out, encoder, joint, FPS if arguments.fps is None else arguments.fps)
    ):
        return
    print(f"{arguments.out}: scored {len(done.scores):,} events; {done.kept:,} keep the scores that they came with")
    for name in done.scores[0] if done.scores else ():
        values = [scores[name] for scores in done.scores]
        print(f"  {name:<24} mean {sum(values) / len(values):.3f}, from {min(values):.3f} to {max(values):.3f}")
    if done.retrieval:
        print(f"\n{retrieval_path(arguments.out)}: recall at 1, 5 and 10, in per cent")
        _print_recall(done.retrieval)


def _print_recall(retrieval: Retrieval) -> None:
    if not retrieval.captions:
        print("  No video has a global caption")
        return
    print(f"  {'Caption':<8}{'videos':>8}{'in pieces':>11}{'text to video':>21}{'video to text':>21}{'chance':>21}")
    for length, recall in retrieval.captions.items():
        chance = {rank: min(1, rank / recall.videos) for rank in recall.text_to_video}
        columns = (recall.text_to_video, recall.video_to_text, chance)
        figures = "".join("   " + "".join(f"{100 * share:6.1f}" for share in column.values()) for column in columns)
        print(f"  {length:<8}{recall.videos:>8,}{recall.in_pieces:>11,}{figures}")
