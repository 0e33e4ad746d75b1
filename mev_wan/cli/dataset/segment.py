"""Propose each video's events, and take in corrections from LosslessCut."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.segmenting.embedded import EmbeddedSegmenter
from mev_wan.annotation.segmenting.prompted import FPS, PromptedSegmenter
from mev_wan.annotation.segmenting.run import segment
from mev_wan.cli.messages import print_lines
from mev_wan.cli.options import add_device_option
from mev_wan.cli.vlm_options import SPECS, add_vlm_options, ask_options, model_from
from mev_wan.errors import InputError
from mev_wan.runtime import Ranks


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="ANNOTATIONS|FOOTAGE", help="curate's output, or a video folder")
    parser.add_argument("--videos", type=Path, metavar="DIR", help="the footage of ANNOTATIONS")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the events, with no captions yet")
    meaning = "write LosslessCut projects here; a rerun takes in those that were changed"
    parser.add_argument("--projects", type=Path, metavar="DIR", help=meaning)
    add_device_option(parser)
    group = parser.add_argument_group("embedded segmenter, the default")
    group.add_argument("--encoder", metavar="REPO|DIR", help="of frames (default: DINOv2-small)")
    group.add_argument("--penalty", type=float, metavar="X", help="above 1 for fewer events, below for more")
    add_vlm_options(parser, "--model", required=False, help=f"ask a model instead: {SPECS}")
    parser.add_argument("--target", choices=("timestamps", "explanation"), help="for --model (default: timestamps)")
    parser.add_argument("--window", type=float, metavar="SECONDS", help="for --model (default: by its frame budget)")


def run(arguments: Namespace) -> None:
    if not arguments.videos and arguments.source.is_file():
        raise InputError(f"{arguments.source}: give a folder of videos, or annotations together with --videos")
    embedded, prompted = (
        {name: value for name in names if (value := getattr(arguments, name)) is not None}
        for names in (("encoder", "penalty"), ("target", "window"))
    )
    if unused := embedded if arguments.vlm else prompted:
        raise InputError(f"--{next(iter(unused))} {'has no use with' if arguments.vlm else 'needs'} --model")

    segmenter: EmbeddedSegmenter | PromptedSegmenter
    if arguments.vlm:
        segmenter = PromptedSegmenter(model_from(arguments), **prompted)
        if segmenter.fps < FPS:
            rate = f"{segmenter.fps:.2g} frames a second; --max-frames {round(segmenter.window * FPS)} gives {FPS}"
            print(f"The model sees a {segmenter.window:g} s window at {rate}", file=sys.stderr)
    else:
        segmenter = EmbeddedSegmenter(device=Ranks.from_environment().device(arguments.device), **embedded)
    footage, annotations = (arguments.videos, arguments.source) if arguments.videos else (arguments.source, None)
    options, pace = (arguments.projects, arguments.dry_run), ask_options(arguments)
    print_lines(segment(footage, annotations, arguments.out, segmenter, *options, **pace), arguments.command)
