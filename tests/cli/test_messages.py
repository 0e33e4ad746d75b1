import ast
import re
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

import pytest

import mev_wan
from mev_wan.cli.messages import with_flags


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("pass `overwrite=True`, or `overwrite`", "pass --overwrite, or --overwrite"),
        ('`num_frames=33` or `offload="group"`', "--num-frames 33 or --offload group"),
        ("`memory_check=False`", "--no-memory-check"),
        ("edit it with `from_video`", "edit it with --from-video"),
        ("`num` and `events` are no flags", "`num` and `events` are no flags"),
    ],
)
def test_keywords_become_the_commands_flags(written, shown):
    command = ArgumentParser()
    for flag in ("--overwrite", "--num-frames", "--offload"):
        command.add_argument(flag)
    command.add_argument("--from", "--from-video")
    command.add_argument("--memory-check", action=BooleanOptionalAction)
    assert with_flags(written, command) == shown


@pytest.mark.parametrize(
    "package", ["annotation", "data", "evaluation", "generation", "studio", "timeline", "training", "vlm"]
)
def test_the_library_neither_prints_nor_names_a_flag(package):
    other_programs = r"`mev-wan [^`]*`|--ntasks|^--\w+$"  # whole commands, SLURM's flags and VBench's
    for path in (Path(mev_wan.__file__).parent / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        assert "print" not in {node.id for node in nodes if isinstance(node, ast.Name)}, path
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        flagged = [text for text in map(str, texts) if re.search(r"(?<!\S)--\w", re.sub(other_programs, "", text))]
        assert not flagged or path.name == "recipes.py", path  # it parses a command line's overrides
