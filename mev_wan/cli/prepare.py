"""Encode annotated footage into a cache of latents and text, for training."""

import re
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections import Counter
from pathlib import Path

import numpy as np

from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_device_option, add_time_unit_option
from mev_wan.data import Footage, Subset, read_exclusions
from mev_wan.data.annotations.takes import PROMPT_KEYS
from mev_wan.errors import InputError
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import Sampling
from mev_wan.runtime import Ranks
from mev_wan.timeline.events import MAX_EVENTS
from mev_wan.training.cache.ledger import has_paper_groups
from mev_wan.training.cache.manifest import MANIFEST, Manifest
from mev_wan.training.cache.plan import Buckets, Plan
from mev_wan.training.cache.sources import find_annotations, find_videos, trainable
from mev_wan.training.engine.recipes import listed


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("annotations", metavar="ANNOTATIONS", help="a folder of captioned clips, a file or a Hub id")
    parser.add_argument(
        "--videos", type=Path, metavar="DIR", help="tar shards or video files (default: beside the annotations)"
    )
    add_time_unit_option(parser)
    parser.add_argument("--revision", help="of a Hub dataset: a branch, tag or commit")
    parser.add_argument("--out", required=True, type=Path, metavar="CACHE", help="what it already holds is reused")
    parser.add_argument("--model", required=True, metavar="nano|REPO|DIR", help="a Wan pipeline in diffusers' layout")
    parser.add_argument("--height", type=int, help="in pixels (default: the model's)")
    parser.add_argument("--width", type=int, help="in pixels (default: the model's)")
    parser.add_argument("--num-frames", type=int, help="4n+1 frames in the longest group (default: the model's)")
    add_device_option(parser)

    def add_list(option: str, metavar: str, help: str) -> None:
        parser.add_argument(option, type=listed, action="extend", default=[], metavar=f"{metavar},...", help=help)

    add_list("--sizes", "HxW", "size buckets: each video goes to the nearest aspect ratio")
    add_list("--lengths", "FRAMES", "length buckets: each group goes to the nearest to its own length")
    parser.add_argument(
        "--paper",
        action=BooleanOptionalAction,
        help="squeeze every run of 2 to 5 events into one length, as the paper does, and do not keep the real speed "
        "(default: off for a new cache, otherwise as the cache was made)",
    )
    parser.add_argument("--min-events", type=int, help="in a group (default: 1, or 2 with --paper)")
    parser.add_argument("--max-events", type=int, help="in a group (default: any number, or 5 with --paper)")
    parser.add_argument("--longest-only", action="store_true", help="with --paper, leave out groups inside another")
    parser.add_argument(
        "--max-speedup",
        type=float,
        help="cut a take that would play faster than this (default: 1.15); with --paper, leave such groups out",
    )
    add_list("--prompts", "LENGTH", "the global captions to cache (default: short,middle,long)")
    parser.add_argument("--baselines", action="store_true", help="also cache the flat and Ultra-Wan baselines' texts")
    parser.add_argument("--split", type=Path, metavar="FILE", help="a split manifest to make or extend, and keep to")
    parser.add_argument("--exclude", type=Path, metavar="FILE", help="ids or hashes of videos to take out and delete")
    parser.add_argument("--restore", type=Path, metavar="FILE", help="the same, of withdrawn videos to bring back")
    add_list("--attributes", "NAME", "only groups with each of these in some event")
    add_list("--without-attributes", "NAME", "only groups with none of these")
    add_list("--camera", "LABEL", "only groups with one of these camera labels")
    add_list("--min-score", "NAME=VALUE", "only groups in which every event reaches these")


def run(arguments: Namespace) -> None:
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InputError(f"{arguments.out}: not a folder")
    model = trainable(ModelFolder.find(arguments.model))
    settings = model.info.sampling.replace(
        height=arguments.height, width=arguments.width, num_frames=arguments.num_frames
    )
    buckets = _buckets(arguments, settings)
    buckets.check(model.info.grid)
    paper = has_paper_groups(arguments.out) if arguments.paper is None else arguments.paper
    if not paper and not arguments.lengths:
        buckets = buckets.with_shorter_lengths(model.info.grid.frame_stride)
    min_events, max_events = (2, 5) if paper else (1, MAX_EVENTS)
    plan = Plan(
        find_annotations(arguments.annotations, arguments.revision),
        settings,
        buckets,
        min_events if arguments.min_events is None else arguments.min_events,
        max_events if arguments.max_events is None else arguments.max_events,
        arguments.longest_only,
        arguments.max_speedup,
        arguments.baselines,
        prompts=arguments.prompts or PROMPT_KEYS,
        subset=_subset(arguments),
        split=arguments.split,
        time_unit=arguments.time_unit,
        excluded=read_exclusions(arguments.exclude) if arguments.exclude else set(),
        restored=read_exclusions(arguments.restore) if arguments.restore else set(),
        real_speed=not paper,
    )
    videos = arguments.videos or find_videos(arguments.annotations, arguments.revision)
    footage = Footage(videos, beside=arguments.videos is None or videos == Path(arguments.annotations))

    from mev_wan.training.cache.prepare import prepare

    manifest = prepare(plan, footage, model, arguments.out, arguments.device)
    if Ranks.from_environment().rank == 0:
        _report(manifest, arguments.out)
        if paper and not arguments.paper:
            print("This cache keeps to the paper's groups; --no-paper keeps the real speed instead", file=sys.stderr)


def _buckets(arguments: Namespace, settings: Sampling) -> Buckets:
    if arguments.sizes and (arguments.height or arguments.width):
        raise InputError("give --sizes, or --height and --width, but not both")
    if arguments.lengths and arguments.num_frames:
        raise InputError("give --lengths or --num-frames, but not both")
    sizes = [_parts(size, r"(\d+)[xX×](\d+)", "--sizes", "480x832,832x480") for size in arguments.sizes]
    lengths = [_parts(length, r"(\d+)", "--lengths", "49,81") for length in arguments.lengths]
    return Buckets.of(settings, [(int(height), int(width)) for height, width in sizes], [int(n) for (n,) in lengths])


def _subset(arguments: Namespace) -> Subset:
    pattern = r"(.+?)\s*>?=\s*(-?\d*\.?\d+)"
    scores = [_parts(score, pattern, "--min-score", "aesthetic_quality=0.5") for score in arguments.min_score]
    least = {name: float(value) for name, value in scores}
    return Subset(arguments.attributes, arguments.without_attributes, arguments.camera, least)


def _parts(text: str, pattern: str, option: str, example: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, text)):
        raise InputError(f"{option} takes a list such as {example}, not {text!r}")
    return match.groups()


def _report(manifest: Manifest, out: Path) -> None:
    samples = manifest.samples
    print(f"{out}: {len(samples)} groups from {len({sample.take for sample in samples})} takes")
    lowest, median, high, highest = np.percentile([sample.speedup for sample in samples], [0, 50, 90, 100])
    print(f"Speed-up: {lowest:.2f}× to {highest:.2f}× (median {median:.2f}×, 90th percentile {high:.2f}×)")
    shapes = Counter("×".join(map(str, sample.shape)) for sample in samples)
    for title, counts in (("Buckets", shapes), ("Splits", Counter(str(sample.split) for sample in samples))):
        if len(counts) > 1:
            print(f"{title}: {', '.join(f'{count} in {name}' for name, count in counts.most_common())}")
    show_list("Left out", manifest.skipped, out / MANIFEST)
    show_list("Clipped", manifest.clipped, out / MANIFEST)
