"""Draw which event each frame will attend to, without loading the model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.generate import add_timelines
from mev_wan.cli.options import add_options, given_options
from mev_wan.errors import InputError, located
from mev_wan.generation.generate import read_sources
from mev_wan.generation.options import COMMAND, generation_options
from mev_wan.generation.plan import Planner, check_targets
from mev_wan.models.adapters.settings import find_adapter
from mev_wan.models.sampling import Sampling, SamplingFile, VideoGrid
from mev_wan.models.settings import ModelInfo, settle
from mev_wan.progress import track

OPTIONS = {key: COMMAND[key] for key in ("model", "adapter", "binding", "num_frames", "switch_frames")}


def add_arguments(parser: ArgumentParser) -> None:
    add_timelines(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="PNG|DIR", help="a .png file, or a folder")
    add_options(parser, OPTIONS)
    parser.add_argument("--overwrite", action="store_true", help="replace pictures that exist")


def run(arguments: Namespace) -> None:
    options = generation_options(given_options(arguments, OPTIONS))
    timelines = read_sources(arguments.timelines, arguments.out, arguments.switch_frames, ".png")
    if "model" in options:
        model = Planner.of(options).model
    else:
        adapter = None if arguments.adapter in (None, "none") else find_adapter(arguments.adapter)[1]
        wan = VideoGrid.from_configs({}, {}), SamplingFile(sampling=Sampling())
        model = ModelInfo("Wan2.1", {}, {}, *wan, recommended={}, scheduler_shift=1, adapter=adapter)
    preset, source = arguments.binding, None
    if adapter := model.adapter:
        preset = adapter.design.text_binding if adapter.design.branch_rank == 0 else adapter.design.event_preset
        source = adapter.source and adapter.source[0]
    if adapter and model.learned.flat:
        raise InputError("this adapter is the flat baseline: it takes one prompt, and binds no event to any frame")

    pictures = []
    for record, entry, target in timelines:
        if target.exists() and not arguments.overwrite:
            raise InputError(f"{target}: it exists; pass --overwrite to replace it")
        asked = ({"num_frames": record.settings.num_frames} if record else {}) | options
        with located(entry.place):
            sampling = settle(model, [entry.timeline], asked, record.settings if record else model.defaults).sampling
            model.grid.check(sampling)
        pictures.append((target, entry, sampling))
    check_targets((target, entry.place) for target, entry, _ in pictures)

    from mev_wan.generation.preview import frame_attention, save_preview

    for target, entry, sampling in track(pictures, "Drawing", disable=len(pictures) == 1):
        attention = frame_attention(entry.timeline, sampling, model.grid.frame_stride, preset, source)
        save_preview(attention, entry.name, target)
        print(target)
