"""Judge a folder of generated videos with MEV-Eval."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mev_wan.cli.evaluation_options import add_prompt_options, read_prompts
from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_device_option
from mev_wan.cli.score import show_summary
from mev_wan.cli.vlm_options import SPECS, add_vlm_options, ask_options, model_from
from mev_wan.errors import InputError
from mev_wan.evaluation.judging.judge import Job, count_calls, judge_videos
from mev_wan.evaluation.protocol.records import read_records
from mev_wan.evaluation.protocol.videos import UNMATCHED, Unmatched, match_videos
from mev_wan.evaluation.results.write import summarise
from mev_wan.files.stored import write_stored
from mev_wan.toy.pixel_judge import PixelJudge
from mev_wan.vlm import VisionLanguageModel

JUDGES = f"pixel (for the toy world), {SPECS}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("videos", type=Path, metavar="VIDEOS", help="one method's folder, searched at any depth")
    parser.add_argument("--records", required=True, type=Path, metavar="FILE", help="the prompts of the videos")
    add_prompt_options(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a rerun reuses the answers there")
    parser.add_argument("--overwrite", action="store_true", help="replace results of other videos or another judge")
    add_vlm_options(parser, "--judge", help=JUDGES)
    add_device_option(parser)


def run(arguments: Namespace) -> int:
    limits = ask_options(arguments)
    matches, unmatched = match_videos(arguments.videos, read_records(arguments.records), required=True)
    prompts = read_prompts([match.record for match in matches], arguments)
    jobs = [Job(match.video, prompt, match.seed) for match, prompt in zip(matches, prompts, strict=True)]
    judge = judge_from(arguments)

    listing = None if arguments.dry_run else arguments.out / UNMATCHED
    show_unmatched(unmatched, listing)
    if listing is None:
        calls, unreadable = count_calls(jobs, judge, arguments.out)
        show_list("Videos that cannot be read", [failure.detail for failure in unreadable])
        print(f"{calls:,} call{'s' * (calls != 1)} to {judge.name} would be made, for {len(jobs):,} matched videos")
        return 0
    results = judge_videos(jobs, judge, arguments.out, overwrite=arguments.overwrite, **limits)
    write_stored(listing, unmatched)
    return show_summary(summarise(results), arguments.out)


def show_unmatched(unmatched: Unmatched, listing: Path | None) -> None:
    show_list("Videos with no record", unmatched.videos_with_no_record, listing)
    show_list("Records with no video", unmatched.records_with_no_video, listing)


def judge_from(arguments: Namespace) -> VisionLanguageModel:
    if arguments.vlm.strip().lower() == PixelJudge.name:
        return PixelJudge()
    if ":" not in arguments.vlm:
        raise InputError(f"--judge is {PixelJudge.name}, {SPECS}, not {arguments.vlm!r}")
    return model_from(arguments)
