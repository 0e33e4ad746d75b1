"""Keep the event boundaries that most annotators agree on."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.annotation.segmenting.merge import merge_files
from mev_wan.annotation.stage import Outputs, list_failures
from mev_wan.cli.options import add_time_unit_option
from mev_wan.data import write_annotations


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="each one annotator's file or folder")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the consensus")
    parser.add_argument("--tolerance", type=float, default=0.5, metavar="SECONDS", help="for agreeing (default: 0.5)")
    meaning = "where too few mark a boundary: merge its segments (the default), or filter the video out"
    parser.add_argument("--disputed", choices=("merge", "filter"), default="merge", help=meaning)
    add_time_unit_option(parser)


def run(arguments: Namespace) -> None:
    outputs = Outputs(arguments.out, "merge")
    outputs.check(arguments.out)
    merged = merge_files(arguments.files, arguments.tolerance, arguments.time_unit)
    list_failures(merged.skipped, len(videos := merged.videos))
    if merged.assumed:
        print(f"No video is named in {', '.join(merged.assumed)}: taken to describe {videos[0].take.id}")
    filtering = arguments.disputed == "filter"
    kept = [video.take for video in videos if not (filtering and video.disputed)]
    outputs.write(arguments.out, write_annotations, kept)

    for video in videos if filtering else ():
        if video.disputed:
            print(f"Filtered {video.take.id}: no agreement at {', '.join(f'{time:g}' for time in video.disputed)} s")
    agreed, disputed = sum(len(video.agreed) for video in videos), sum(len(video.disputed) for video in videos)
    print(f"Agreement: boundary F1 {merged.agreement:.3f} between annotators, within {arguments.tolerance:g} s")
    print(
        f"Boundaries: {agreed:,} stand ({sum(video.unanimous for video in videos):,} unanimous), {disputed:,} disputed"
    )
    print(f"Videos: {sum(not video.disputed for video in videos):,} of {len(videos):,} have no dispute")
    if merged.skipped:
        print(f"Not merged: {len(merged.skipped):,}, such as {merged.skipped[0]}")
    print(f"{arguments.out}: {len(kept):,} videos, {sum(len(take.timeline.events) for take in kept):,} events")
