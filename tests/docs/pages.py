"""Reading the manual's pages, and running their code blocks as they stand."""

import re
import subprocess
from pathlib import Path

from markdown_it import MarkdownIt

from mev_wan.cli import main

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# One shell command: a here-document through its last line, or a line with its continuations.
COMMAND = re.compile(r"^[^\n]*<<'(\w+)'\n.*?^\1$|^(?:[^\n]*\\\n)*[^\n]+", re.MULTILINE | re.DOTALL)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def run_page(page, added_options=lambda words: ()):
    """Run each `python` and `sh` block in order, in the current folder. Gives the names that the Python leaves.

    `added_options` takes the words after `mev-wan`, and gives more, for a page whose own models are too large.
    """
    names = {}
    for block in (token for token in tokens(page) if token.type == "fence"):
        if block.info == "python":
            lines_above = "\n" * (block.map[0] + 1)  # so that a traceback names the page's own line
            exec(compile(lines_above + block.content, page, "exec"), names)
        elif block.info == "sh":
            for command in COMMAND.finditer(block.content):
                assert _run(command[0], added_options) == 0, f"{page.name}: {command[0]}"
    return names


def _run(command, added_options):
    """Our own commands run in this process, which has torch loaded already."""
    if command.startswith("mev-wan "):
        words = _words(command)[1:]
        return main([*words, *map(str, added_options(words))])
    if command.startswith("python -m benchmarks "):
        from benchmarks.__main__ import main as benchmarks

        return benchmarks(_words(command)[3:])
    return subprocess.run(["bash", "-c", command]).returncode


def _words(command):
    """The command's words after the shell has dealt with quotes, patterns and comments."""
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], stdout=subprocess.PIPE, text=True, check=True)
    return printed.stdout.split("\0")[:-1]
