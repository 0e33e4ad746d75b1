"""Fine-tune an adapter on a prepared cache, or go on with a run that stopped."""

import sys
from argparse import REMAINDER, ArgumentParser, Namespace

from mev_wan.errors import StoppedError

TRY_AGAIN = 75  # EX_TEMPFAIL


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as wan-1.3b")
    parser.add_argument(
        "overrides", nargs=REMAINDER, help="any of the recipe's keys, such as --out runs/b --trainer.max_steps 100"
    )
    parser.set_defaults(print_help=parser.print_help)


def run(arguments: Namespace) -> int:
    if {"-h", "--help"} & {*arguments.overrides}:
        return arguments.print_help() or 0

    from mev_wan.training.cache import read_manifest
    from mev_wan.training.recipe import read_recipe

    recipe = read_recipe(arguments.recipe, arguments.overrides)
    read_manifest(recipe.cache)

    from mev_wan.training.train import train

    try:
        print(train(recipe))
    except StoppedError as error:
        print(f"mev-wan: {error}", file=sys.stderr)
        return TRY_AGAIN
    return 0
