"""Rows as plain columns, CSV or JSON."""

import csv
import dataclasses
import datetime
import io
import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from workers.observe.text import printable

# Columns of plain text.


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows as aligned columns. Empty columns are left out, and control characters are shown escaped."""
    columns = [list(map(printable, column)) for column in zip(heading, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


# Rows of Python values as CSV or JSON.

_DEEPEST = 30
_NOT_TAKEN_AS_TEXT = re.compile(r"\s*[=+\-@'\t\r\n]|\s*(?:[$(.]*\d[\d\s.,:/%)eE+-]*|true|false)\s*\Z", re.IGNORECASE)
"""What a spreadsheet would run as a formula, or turn into a number, a date or a truth value."""
_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""What would move a terminal's cursor, start an escape sequence, or reorder the text."""


def print_json(rows: Sequence[Mapping[str, Any]]) -> None:
    print("[", ",\n ".join(json.dumps(_plain(row)) for row in rows), "]", sep="")


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float | complex | datetime.date):
        return str(value)
    plain = _plain(value)
    if isinstance(plain, str):
        return _escaped(f"'{plain}" if _NOT_TAKEN_AS_TEXT.match(plain) else plain)
    return _escaped(json.dumps(plain, ensure_ascii=False)) if isinstance(plain, list | dict) else plain


def _escaped(text: str) -> str:
    """The text with control characters escaped as in JSON, so that a cell that holds JSON keeps its meaning."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _plain(value: Any, depth: int = 0) -> Any:
    """The value in the types that JSON has. Anything else becomes text."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > _DEEPEST:
        return repr(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else repr(key): _plain(one, depth + 1) for key, one in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(one, depth + 1) for one in value]
    for method in ("to_dict", "tolist"):  # pandas, then NumPy and PyTorch
        if callable(getattr(value, method, None)) and not isinstance(value, type):
            return _plain(getattr(value, method)(), depth + 1)
    return str(value) if isinstance(value, os.PathLike | datetime.date) else repr(value)
