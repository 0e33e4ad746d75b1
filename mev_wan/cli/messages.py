"""The library's messages, as a command shows them. The library names Python keywords, and a command names its flags."""

import logging
import re
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from mev_wan.progress import say

SHOWN = 10
_KEYWORD = re.compile(r'`(\w+)(?:="?([^`"]+)"?)?`')


def with_flags(message: object, command: ArgumentParser) -> str:
    """`overwrite=True` becomes --overwrite, and `steps=4` --steps 4, where the command has such a flag."""

    def flag(keyword: re.Match[str]) -> str:
        name, value = keyword[1].replace("_", "-"), keyword[2]
        name = f"--no-{name}" if value == "False" else f"--{name}"
        if not re.search(rf"{name}(?![\w-])", command.format_help()):
            return keyword[0]
        return name if value in (None, "True", "False") else f"{name} {value}"

    return _KEYWORD.sub(flag, str(message))


@contextmanager
def showing_remarks(command: ArgumentParser) -> Iterator[None]:
    """Within this, what the library logs, from INFO up, goes to standard error above any progress bar."""

    class Remarks(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(with_flags(record.getMessage(), command))

    logger, handler = logging.getLogger("mev_wan"), Remarks()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_lines(lines: Iterable[str], command: ArgumentParser) -> None:
    for line in lines:
        print(with_flags(line, command))


def show_list(title: str, items: Sequence[object], rest_in: object = None) -> None:
    """A warning that lists all of the items, or the first few if a file or a command has the rest."""
    if items:
        cut = rest_in and len(items) > SHOWN
        shown = [*items[:SHOWN], f"and {len(items) - SHOWN:,} more, in {rest_in}"] if cut else items
        logging.getLogger(__name__).warning("\n  ".join([f"{title} ({len(items):,}):", *map(str, shown)]))
