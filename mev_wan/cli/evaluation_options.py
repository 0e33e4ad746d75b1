"""The options that the evaluation commands share, and the reading of the files that they name."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from mev_wan.cli.messages import show_list
from mev_wan.cli.options import add_time_unit_option
from mev_wan.data.video.media import videos_in
from mev_wan.errors import InputError, located
from mev_wan.evaluation.methods import Method, named_sources, read_methods
from mev_wan.evaluation.protocol.prompts import Asked, Prompt, place_events, read_durations
from mev_wan.evaluation.protocol.records import Record, read_records
from mev_wan.evaluation.protocol.videos import match_files, videos_with_events
from mev_wan.evaluation.results.read import check_judged_videos, read_results


def add_subcommands(parser: ArgumentParser, *runs: Callable[[Namespace], int | None]) -> list[ArgumentParser]:
    """A parser for each function, with its name, and its docstring for help."""
    commands, parsers = parser.add_subparsers(required=True, metavar="COMMAND"), []
    for run in runs:
        parsers.append(commands.add_parser(run.__name__.strip("_"), help=run.__doc__, description=run.__doc__))
        parsers[-1].set_defaults(run=run, command=parsers[-1])
    return parsers


def add_prompt_options(parser: ArgumentParser, required: bool = True) -> None:
    shares = parser.add_mutually_exclusive_group(required=required)
    shares.add_argument("--annotations", type=Path, metavar="FILE", help="its durations give each event's share")
    shares.add_argument("--equal-shares", action="store_true", help="give events equal times, unlike the protocol")
    add_time_unit_option(parser)


def read_prompts(records: Sequence[Record], arguments: Namespace) -> list[Prompt]:
    if arguments.equal_shares:
        return place_events(records, None)
    takes, skipped = read_durations(arguments.annotations, arguments.time_unit)
    show_list("Annotations left out", skipped, "`mev-wan inspect --json`")
    with located(arguments.annotations):
        return place_events(records, takes)


def _add_record_options(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--records", type=Path, metavar="FILE", help=purpose)
    add_prompt_options(parser, required=False)


def _records_from(arguments: Namespace) -> list[Record]:
    if bool(arguments.records) != bool(arguments.annotations or arguments.equal_shares):
        raise InputError("--records goes with one of --annotations and --equal-shares")
    return read_records(arguments.records) if arguments.records else []


def add_method_options(parser: ArgumentParser) -> None:
    parser.add_argument("methods", nargs="+", metavar="NAME=RESULTS", help="a folder of judged results for each method")
    _add_record_options(parser, "for the captions, which the official evaluator's results lack")


def methods_from(arguments: Namespace) -> list[Method]:
    records = _records_from(arguments)
    return read_methods(named_sources(arguments.methods), read_prompts(records, arguments) if records else ())


def add_video_options(parser: ArgumentParser) -> None:
    parser.add_argument("videos", type=Path, metavar="VIDEOS", help="a video, or a folder searched at any depth")
    parser.add_argument("--results", type=Path, metavar="DIR", help="judged results, for the events")
    _add_record_options(parser, "prompt records, for the events (default: the .json beside each video)")


def videos_from(arguments: Namespace) -> dict[Path, Asked]:
    results = read_results(arguments.results) if arguments.results else []
    check_judged_videos(results)
    known = {result.video.resolve(): result.asked for result in results if result.events}
    records, source = _records_from(arguments), arguments.videos
    files = [source] if source.is_file() else videos_in(source)
    if records:
        matches, _ = match_files(files, records)
        for match, prompt in zip(matches, read_prompts([match.record for match in matches], arguments), strict=True):
            known[match.video.resolve()] = prompt.asked
    videos = videos_with_events(files, known)
    if eventless := [video for video, asked in videos.items() if not asked.events]:
        print(f"No events are known for {len(eventless):,} of the videos, such as {eventless[0]}: they are taken whole")
    return videos
