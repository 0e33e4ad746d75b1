"""Fine-tune a vision-language model to find events, or go on with a run that stopped."""

import sys
from argparse import REMAINDER, ArgumentParser, Namespace

from mev_wan.cli.train import TRY_AGAIN
from mev_wan.errors import StoppedError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe: qwen3-vl or smolvlm2")
    parser.add_argument(
        "overrides", nargs=REMAINDER, help="any of the recipe's keys, such as --annotations a.json --videos footage"
    )


def run(arguments: Namespace) -> int:
    from mev_wan.annotation.finetune.corpus import read_corpus
    from mev_wan.annotation.finetune.recipe import read_recipe
    from mev_wan.vlm import open_model

    recipe = read_recipe(arguments.recipe, arguments.overrides)
    open_model(f"local:{recipe.model}").check()
    corpus = read_corpus(recipe)

    from mev_wan.annotation.finetune.train import train_segmenter

    try:
        print(train_segmenter(recipe, corpus))
    except StoppedError as error:
        print(f"mev-wan: {error}", file=sys.stderr)
        return TRY_AGAIN
    return 0
