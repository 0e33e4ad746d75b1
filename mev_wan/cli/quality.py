"""Measure VBench-style consistency, flicker and motion, for each video and each of its events."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.evaluation_options import add_video_options, videos_from
from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_device_option
from mev_wan.errors import InputError
from mev_wan.evaluation.features import DEFAULT_ENCODER, FrameEncoder
from mev_wan.evaluation.playback import MAX_FPS
from mev_wan.evaluation.quality.measurements import QUALITY, Measurements, measure_videos


def add_arguments(parser: ArgumentParser) -> None:
    add_video_options(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for quality.json and quality.csv")
    parser.add_argument("--overwrite", action="store_true", help="replace those two files")
    parser.add_argument("--encoder", metavar="REPO|DIR", help="an image encoder (default: facebook/dinov2-small)")
    parser.add_argument("--size", type=int, help="the encoder's input in pixels; 112 is faster (default: its own)")
    parser.add_argument("--fps", type=float, help="one rate for methods whose videos differ (default: each video's)")
    add_device_option(parser)


def run(arguments: Namespace) -> int:
    file = arguments.out / QUALITY
    for path in (file, file.with_suffix(".csv")):
        if path.exists() and not arguments.overwrite:
            raise InputError(f"{path}: it exists; pass --overwrite to replace it")
    if arguments.fps is not None and not 0 < arguments.fps <= MAX_FPS:
        raise InputError(f"--fps must be above 0 and at most {MAX_FPS}, not {arguments.fps}")
    encoder = FrameEncoder(arguments.encoder or DEFAULT_ENCODER, arguments.device, arguments.size)
    videos = videos_from(arguments)
    arguments.out.mkdir(parents=True, exist_ok=True)  # fail now, and not after the work
    return save_and_show(measure_videos(videos, encoder, arguments.out, arguments.fps), file)


def save_and_show(measured: Measurements, file: Path) -> int:
    """Returns the exit status."""
    if not measured.videos:
        raise InputError(f"no video can be measured. The first: {measured.failed[0]}")
    measured.save(file)
    events = [(video, n, event) for video in measured.videos for n, event in enumerate(video.events, 1)]
    short = [f"{video.video}, event {number}" for video, number, event in events if not event.scores]
    print(f"{'':<32}{f'{len(measured.videos):,} videos':>14}{f'{len(events) - len(short):,} events':>14}")
    for name, means in measured.means().items():
        print(f"{name:<32}", *(f"{'-' if mean is None else f'{mean:.4f}':>14}" for mean in means), sep="")
    print(f"Wrote {file} and {file.with_suffix('.csv').name}")
    show_list("Events with no scores, as they have too few frames or were left out", short, file)
    show_list("Failed", measured.failed, file)
    return 1 if measured.failed else 0
