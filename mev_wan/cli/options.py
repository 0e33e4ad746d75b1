"""Options that several commands share."""

import ast
import re
from argparse import REMAINDER, Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from keyword import iskeyword
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from mev_wan.errors import InputError

if TYPE_CHECKING:
    from mev_wan.options import Declared

# Someone who repeats one of these expects both values to be used, so it is refused. For other flags the last wins.
_ONLY_ONCE = {"seed", "seeds", "redo", "caption", "image", "last_image", "video", "from_video"}
_ONLY_ONCE |= {"adapter", "transformer", "transformer_2", "decoder"}


def add_commands(parser: ArgumentParser, package: str, names: Sequence[str]) -> None:
    """Each name is a module of `package`, with `add_arguments` and, unless it has commands of its own, `run`.

    Only the chosen command is imported. A command's help is its module's docstring, which is read from the source.
    """
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)
    for name in names:
        spec: Any = find_spec(f"{package}.{name.replace('-', '_')}")
        summary = ast.get_docstring(ast.parse(spec.loader.get_source(spec.name)))
        commands.add_parser(name, help=summary, description=summary).module = spec.name


class _Command(ArgumentParser):
    module: str | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.module:
            command = import_module(self.module)
            self.set_defaults(run=getattr(command, "run", None), command=self)
            command.add_arguments(self)
        return super().parse_known_args(args, namespace)


def add_options(parser: ArgumentParser, declared: "Declared") -> None:
    """A flag for each of the library's options. One that is not given is None, and the library checks the others."""
    for key, field in declared.items():
        flag, kinds = f"--{(field.title or key).replace('_', '-')}", (field.annotation, *get_args(field.annotation))
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        text = re.sub(r"`(\w+)`", lambda keyword: f"--{keyword[1].replace('_', '-')}", str(field.description))
        if bool in kinds:
            parser.add_argument(flag, dest=key, action=BooleanOptionalAction, help=text)
        else:
            placeholder = (field.examples or [None])[0] or "|".join(choices) or None
            action = "append" if list in map(get_origin, kinds) else _Once if key in _ONLY_ONCE else "store"
            flags = [flag, f"--{key.replace('_', '-')}"][: 1 + iskeyword(field.title or "")]  # as messages name it
            parser.add_argument(*flags, dest=key, action=action, metavar=placeholder, help=text)


def given_options(arguments: Namespace, declared: "Declared") -> dict[str, Any]:
    return {key: value for key in declared if (value := getattr(arguments, key, None)) is not None}


class _Once(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise InputError(f"{flag} takes one value, and is given {getattr(namespace, self.dest)} and {value}")
        setattr(namespace, self.dest, value)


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
