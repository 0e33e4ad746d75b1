"""Fine-tune a vision-language model to find events, or go on with a run that stopped."""

from argparse import ArgumentParser, Namespace

from mev_wan.annotation.finetune.corpus import read_corpus
from mev_wan.annotation.finetune.recipe import read_recipe
from mev_wan.cli.options import add_recipe_arguments
from mev_wan.vlm import open_model


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser, "qwen3-vl or smolvlm2", "--annotations a.json --videos footage")
    parser.usage = "%(prog)s RECIPE [--out DIR] [--model NAME] [--allow-changes true] [--KEY VALUE ...]"


def run(arguments: Namespace) -> None:
    recipe = read_recipe(arguments.recipe, arguments.overrides)
    open_model(f"local:{recipe.model}").check()
    corpus = read_corpus(recipe)

    from lightning.pytorch.utilities import rank_zero_only

    from mev_wan.annotation.finetune.train import train_segmenter

    rank_zero_only(print)(train_segmenter(recipe, corpus))
