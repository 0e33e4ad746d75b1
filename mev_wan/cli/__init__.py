"""The `mev-wan` command. Only the chosen subcommand is imported, and it loads torch only after checking its input."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from importlib.metadata import version

from mev_wan.cli.messages import showing_remarks, with_flags
from mev_wan.cli.options import add_commands
from mev_wan.cli.process import set_up_process
from mev_wan.errors import DivergenceError, InputError, StoppedError

TRY_AGAIN = 75  # EX_TEMPFAIL
COMMANDS = (
    *("demo", "generate", "studio", "preview", "doctor", "bench"),
    *("inspect", "dataset", "prepare", "train", "export"),
    *("experiment", "records", "evaluate", "score", "compare", "ratings", "quality", "vbench"),
)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # run as a command, and not called by another program
        set_up_process()
    parser = argparse.ArgumentParser(prog="mev-wan", description="Videos from timelines of events, on Wan2.1.")
    parser.add_argument("--version", action="version", version=version("mev-wan"))
    plugins = "run this Python file first, so that it can register bindings; may be repeated"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=plugins)
    add_commands(parser, __name__, COMMANDS)
    arguments = argparse.Namespace(command=parser, own_process=argv is None)
    try:
        parser.parse_args(argv, arguments)
        for plugin in arguments.plugin:
            runpy.run_path(plugin)
        with showing_remarks(arguments.command):
            return arguments.run(arguments) or 0
    except (InputError, DivergenceError, StoppedError, OSError) as error:
        print(f"mev-wan: {with_flags(error, arguments.command)}", file=sys.stderr)
        return TRY_AGAIN if isinstance(error, StoppedError) else 1
    except KeyboardInterrupt:
        return 130
