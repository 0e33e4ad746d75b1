"""Turn raw footage into a dataset, one stage at a time."""

from argparse import ArgumentParser

from mev_wan.cli.options import add_commands

STAGES = ("split",)


def add_arguments(parser: ArgumentParser) -> None:
    add_commands(parser, __name__, STAGES)
