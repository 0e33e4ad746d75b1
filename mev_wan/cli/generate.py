"""Make a video from each timeline, with its record and subtitles beside it."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mev_wan.cli.options import add_options, given_options
from mev_wan.cli.process import hiding_unused_packages
from mev_wan.generation.generate import plan_jobs, run_jobs
from mev_wan.generation.options import COMMAND, generation_options
from mev_wan.progress import Progress, track
from mev_wan.runtime import Ranks


def add_arguments(parser: ArgumentParser) -> None:

    add_timelines(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE|DIR", help="an .mp4 file, or a folder")
    add_options(parser, COMMAND)
    parser.epilog = "An option that is left out comes from the video's record, or else from the adapter and the model."


def add_timelines(parser: ArgumentParser) -> None:
    kinds = "YAML or JSON, a Prompt Relay or LongLive file, or the .json beside a video"
    parser.add_argument("timelines", nargs="+", type=Path, metavar="TIMELINE", help=kinds)


def run(arguments: Namespace) -> None:

    options = generation_options(given_options(arguments, COMMAND) | {"distributed": True})
    jobs = plan_jobs(arguments.timelines, arguments.out.expanduser(), options)
    # Compilers, other back ends and Lightning's launcher code import packages that might need the hidden ones.
    imports_more = Ranks.from_environment().count > 1 or options.keys() & {"compile", "attention_backend"}
    hiding = hiding_unused_packages({job.setup for job in jobs})
    with hiding if arguments.own_process and not imports_more else nullcontext(), showing_progress() as progress:
        run_jobs(jobs, options, progress)


@contextmanager
def showing_progress(paths: bool = True) -> Iterator[Callable[[Progress], None]]:
    """A listener for `generate`: one bar for all the steps, and with `paths`, each video's path and settings."""
    with ExitStack() as stack:
        bars: list[Any] = []

        def show(progress: Progress) -> None:
            if progress.stage == "denoising" and not bars:
                bars.append(stack.enter_context(track(range(progress.total), "Generating", unit="step")))
            for bar in bars:
                bar.update(progress.done - bar.n)
                if progress.video is not None:
                    bar.close() if progress.done == progress.total else bar.clear()
            if progress.video is not None and paths:
                print(progress.video, flush=True)
                print(f"  {progress.settings}", file=sys.stderr)

        yield show
