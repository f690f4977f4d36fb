"""Columns of plain text."""

from collections.abc import Sequence

from workers.observe.amounts import printable


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns with nothing in them are left out. Control characters are shown escaped."""
    columns = [list(map(printable, column)) for column in zip(heading, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
