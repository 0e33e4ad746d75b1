"""Options that several commands share."""

from argparse import REMAINDER, Action, ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any


def add_commands(parser: ArgumentParser, package: str, names: Sequence[str]) -> None:
    """Each name is a module of `package`, with `add_arguments` and, unless it has commands of its own, `run`."""
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        command = import_module(f"{package}.{name.replace('-', '_')}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=getattr(command, "run", None), command=subparser)
        command.add_arguments(subparser)


def add_model_options(parser: ArgumentParser, frames_help: str) -> None:
    parser.add_argument("--model", required=True, metavar="nano|REPO|DIR", help="a Wan pipeline in diffusers' layout")
    parser.add_argument("--height", type=int, help="in pixels (default: the model's)")
    parser.add_argument("--width", type=int, help="in pixels (default: the model's)")
    parser.add_argument("--num-frames", type=int, help=frames_help)
    add_device_option(parser)


def add_recipe_arguments(parser: ArgumentParser, shipped: str, example: str) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or a shipped recipe such as {shipped}")
    parser.add_argument("overrides", nargs=REMAINDER, action=_Overrides, help=f"the recipe's keys, such as {example}")


class _Overrides(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, words: Any, option: str | None = None) -> None:
        if {"-h", "--help"} & {*words}:
            parser.parse_args(["--help"])
        namespace.overrides = words


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")


def add_time_unit_option(parser: ArgumentParser) -> None:
    parser.add_argument("--time-unit", metavar="s|ms|25fps|frames", help="of times whose file states none")
