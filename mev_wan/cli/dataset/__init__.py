"""Turn raw footage into a dataset, one stage at a time."""

from argparse import ArgumentParser

from mev_wan.cli.options import add_commands

STAGES = ("curate", "segment", "merge", "compare", "train-segmenter", "caption", "review", "score", "split", "audit")


def add_arguments(parser: ArgumentParser) -> None:
    add_commands(parser, __name__, STAGES)
