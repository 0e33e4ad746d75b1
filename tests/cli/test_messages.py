from argparse import ArgumentParser, BooleanOptionalAction

import pytest

from mev_wan.cli.messages import with_flags


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("pass `overwrite=True`, or `overwrite`", "pass --overwrite, or --overwrite"),
        ('`num_frames=33` or `offload="group"`', "--num-frames 33 or --offload group"),
        ("`memory_check=False`", "--no-memory-check"),
        ("`num` and `events` are no flags", "`num` and `events` are no flags"),
    ],
)
def test_keywords_become_the_commands_flags(written, shown):
    command = ArgumentParser()
    for flag in ("--overwrite", "--num-frames", "--offload"):
        command.add_argument(flag)
    command.add_argument("--memory-check", action=BooleanOptionalAction)
    assert with_flags(written, command) == shown
