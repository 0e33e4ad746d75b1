"""Draw MEV-Eval's prompt records, and make their videos here or with LongLive."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from mev_wan.cli.evaluation_options import add_prompt_options, add_subcommands, read_prompts
from mev_wan.cli.generate import showing_progress
from mev_wan.cli.inspect import add_annotation_arguments, read_takes
from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_options, given_options
from mev_wan.data.splits import Splits, content_of
from mev_wan.errors import InputError
from mev_wan.evaluation.protocol.longlive import collect_videos, export_prompts, read_config
from mev_wan.evaluation.protocol.prompts import Prompt, with_seeds
from mev_wan.evaluation.protocol.records import Record, draw_records, read_records, records_text, write_records
from mev_wan.evaluation.protocol.videos import plan_videos
from mev_wan.files.stored import read_stored
from mev_wan.generation.generate import run_jobs
from mev_wan.generation.options import SHARED, generation_options
from mev_wan.generation.plan import VideoJob
from mev_wan.generation.record import SEEN_IN_TRAINING

MAX_DRAWS = 1_000


def add_arguments(parser: ArgumentParser) -> None:
    draw, generate, export, collect = add_subcommands(parser, _draw, _generate, _export, _collect)
    add_annotation_arguments(draw)
    draw.add_argument("--split", required=True, type=Path, metavar="FILE", help="the manifest of `dataset split`")
    draw.add_argument("--out", required=True, type=Path, metavar="FILE", help="the records, as JSON")
    add_draw_options(draw)
    draw.add_argument("--overwrite", action="store_true", help="replace other records at --out")

    for subparser in (generate, export):
        subparser.add_argument("records", type=Path, metavar="RECORDS")
        add_prompt_options(subparser)
        subparser.add_argument("--out", required=True, type=Path, metavar="DIR")
        subparser.add_argument("--seeds", type=int, nargs="+", metavar="N", help="default: each record's draws, or 0")
    add_options(generate, SHARED)
    generate.set_defaults(resume=True)
    export.add_argument("--num-frames", type=int, default=81, help="12n − 3 (default: 81)")
    export.add_argument("--config", type=Path, metavar="FILE", help="LongLive's own YAML, to complete each run's")

    collect.add_argument("export", type=Path, metavar="EXPORT", help="the folder that `records export` wrote")
    collect.add_argument("--out", required=True, type=Path, metavar="DIR")


def add_draw_options(parser: ArgumentParser) -> None:
    parser.add_argument("--draws", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--prompts", type=int, default=128, metavar="N", help="in each draw (default: 128)")
    parser.add_argument("--events", type=int, nargs=2, default=(2, 5), metavar=("MIN", "MAX"), help="default: 2 5")
    parser.add_argument("--seed", type=int, default=0, help="the first draw's; each next one adds 1 (default: 0)")


def drawn_records(arguments: Namespace) -> list[Record]:
    if not 1 <= arguments.draws <= MAX_DRAWS:
        raise InputError(f"--draws must be between 1 and {MAX_DRAWS:,}, not {arguments.draws}")
    splits, annotated = read_stored(arguments.split, Splits), read_takes(arguments)[0]
    splits = splits.named_as(content_of(annotated, {}))
    takes = [take for take in annotated if splits.videos.get(take.id) == "test"]
    if not takes:
        raise InputError(f"{arguments.split}: none of the videos of {arguments.annotations} is in its test split")
    seeds = range(arguments.seed, arguments.seed + arguments.draws)
    records = draw_records(takes, seeds, arguments.prompts, *arguments.events)
    for record in records:
        record.source_hashes = list(splits.content.get(record.uuid, ()))
    return records


def show_seen(jobs: Sequence[VideoJob]) -> None:
    seen = sorted({job.place for job in jobs if SEEN_IN_TRAINING in job.extra})
    show_list("Prompts from videos that the adapter was trained on", seen, "the .json beside each video")


def _draw(arguments: Namespace) -> None:
    """Draw prompts from the test split."""
    records = drawn_records(arguments)
    unhashed = [record.model_copy(update={"source_hashes": []}) for record in records]
    same = records_text(unhashed).encode(), records_text(records).encode()  # an earlier release wrote no hashes
    if arguments.out.exists() and not arguments.overwrite and arguments.out.read_bytes() not in same:
        raise InputError(f"{arguments.out}: it exists; pass --overwrite to replace it")
    write_records(arguments.out, records)
    print(f"{arguments.out}: {len(records):,} records, for {arguments.draws:,} × {arguments.prompts:,} videos")


def _generate(arguments: Namespace) -> None:
    """Make each record's videos under their official names. Those already made are kept."""
    options = generation_options(given_options(arguments, SHARED) | {"distributed": True})
    jobs = plan_videos(_seeded_prompts(arguments), arguments.out, options)
    show_seen(jobs)
    with showing_progress() as progress:
        run_jobs(jobs, options, progress)


def _export(arguments: Namespace) -> None:
    """Write the prompts as LongLive's JSON Lines, with a config for each run."""
    config = read_config(arguments.config) if arguments.config else None
    prompts = _seeded_prompts(arguments)
    runs = export_prompts(prompts, arguments.out, arguments.num_frames, config).runs
    print(f"{arguments.out}: {len(prompts):,} videos in {len(runs):,} runs of LongLive, one for each .yaml file")


def _collect(arguments: Namespace) -> int:
    """Copy LongLive's videos under their official names."""
    videos, absent = collect_videos(arguments.export, arguments.out)
    print(f"{arguments.out}: {len(videos):,} videos")
    show_list("Prompts for which LongLive made no video", absent)
    return 1 if absent else 0


def _seeded_prompts(arguments: Namespace) -> list[tuple[Prompt, int]]:
    return with_seeds(read_prompts(read_records(arguments.records), arguments), arguments.seeds)
