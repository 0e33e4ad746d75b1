"""Tables on standard output."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table with no rows is left out. A file or a pipe gets wide lines, so that no cell is cut short."""
    others = (Column(name, justify="right", overflow="fold") for name in columns[1:])
    table = Table(columns[0], *others)
    for row in rows:
        table.add_row(*row)
    if table.rows:
        Console(width=None if sys.stdout.isatty() else 160, markup=False, emoji=False).print(table)
