"""Draw which event each frame will attend to, without loading the model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.generate import add_timeline_arguments
from mev_wan.errors import InputError

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".pdf", ".svg")  # any other name is a folder's


def add_arguments(parser: ArgumentParser) -> None:
    add_timeline_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="PNG|DIR", help="a .png file, or a folder")
    parser.add_argument("--model", metavar="nano|REPO|DIR", help="for its frame rate and stride (default: Wan2.1's)")
    parser.add_argument("--adapter", metavar="DIR|none", help="for its way of binding (default: the model's own)")
    parser.add_argument("--num-frames", type=int, help="as for generate")
    parser.add_argument("--overwrite", action="store_true", help="replace pictures that exist")


def run(arguments: Namespace) -> None:
    from mev_wan.generation.generate import is_one_file, read_sources
    from mev_wan.generation.plan import Planner, Setup, check_targets, fit_settings
    from mev_wan.models.adapters.settings import find_adapter
    from mev_wan.models.sampling import Sampling, VideoGrid

    files = read_sources(arguments.timelines, arguments.switch_frames)
    single = is_one_file(arguments.out, sum(len(timelines) for _, timelines in files), ".png", PICTURE_SUFFIXES)
    defaults, grid, preset = Sampling(), VideoGrid.from_configs({}, {"patch_size": (1, 2, 2)}), None
    if arguments.model is not None:
        planner = Planner(Setup(model=arguments.model, adapter=arguments.adapter))
        defaults, grid, preset = planner.defaults, planner.grid, planner.event_preset
    elif arguments.adapter not in (None, "none"):
        _, config = find_adapter(arguments.adapter)
        defaults, preset = config.sampling or defaults, config.design.event_preset
    if preset == "flat":
        raise InputError("this adapter is the flat baseline: it takes one prompt, and binds no event to any frame")

    pictures = []
    for record, timelines in files:
        changes = dict(record.settings) if record else {}
        changes |= {} if arguments.num_frames is None else {"num_frames": arguments.num_frames}
        for entry in timelines:
            target = arguments.out if single else arguments.out / f"{entry.name}.png"
            if target.exists() and not arguments.overwrite:
                raise InputError(f"{target}: it exists; pass --overwrite to replace it")
            pictures.append((target, entry, fit_settings(entry.timeline, entry.place, defaults, grid, changes)))
    check_targets((target, entry.place) for target, entry, _ in pictures)

    from mev_wan.generation.preview import frame_attention, save_preview
    from mev_wan.progress import track

    for target, entry, settings in track(pictures, "Drawing", disable=len(pictures) == 1):
        attention = frame_attention(entry.timeline, settings, grid.frame_stride, preset)
        save_preview(attention, entry.name, target)
        print(target)
