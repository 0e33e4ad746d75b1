"""Lay out clips for the official VBench tool, and read its results back."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.evaluation_options import add_subcommands, add_video_options, videos_from
from mev_wan.cli.messages import show_list
from mev_wan.cli.quality import save_and_show
from mev_wan.evaluation.quality.measurements import VBENCH
from mev_wan.evaluation.quality.vbench import LAYOUT, command, lay_out, read_back


def add_arguments(parser: ArgumentParser) -> None:
    layout, read = add_subcommands(parser, _layout, _read)
    add_video_options(layout)
    layout.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    read.add_argument("folder", type=Path, metavar="DIR", help="the folder of `layout`, after VBench has run")


def _layout(arguments: Namespace) -> int:
    """Write each video and each event as a clip, and print VBench's command."""
    layout = lay_out(videos_from(arguments), arguments.out)
    print(f"Wrote {len(layout.settings['clips']):,} clips. In VBench's own environment, with a CUDA GPU, run:")
    print(f"  {command(layout, arguments.out)}")
    print("Then give that folder to: mev-wan vbench read")
    show_list("Videos left out", layout.failed, arguments.out / LAYOUT)
    return 1 if layout.failed else 0


def _read(arguments: Namespace) -> int:
    """Turn VBench's results into vbench.json and vbench.csv, by video and event."""
    return save_and_show(read_back(arguments.folder), arguments.folder / VBENCH)
