"""Fine-tune an adapter on a prepared cache, or go on with a run that stopped."""

from argparse import ArgumentParser, Namespace

from mev_wan.cli.options import add_recipe_arguments
from mev_wan.training.cache.manifest import read_manifest
from mev_wan.training.recipe import read_recipe


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, "wan-1.3b", "--out runs/b --trainer.max_steps 100")
    parser.usage = "%(prog)s RECIPE [--out DIR] [--init ADAPTER] [--allow-changes true] [--KEY VALUE ...]"


def run(arguments: Namespace) -> None:
    recipe = read_recipe(arguments.recipe, arguments.overrides)
    read_manifest(recipe.cache)

    from lightning.pytorch.utilities import rank_zero_only

    from mev_wan.training.train import train

    rank_zero_only(print)(train(recipe))
