"""The rows of a CSV file as a spreadsheet saves it: any separator, a title above the header, empty rows."""

import csv
import io
import re
from collections.abc import Collection
from typing import NamedTuple

from workers.observe.text import counted, listed

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
"""How many rows at the top are searched for the header."""
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(?:[.\s]\d{3})*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?\d{1,3}(?:[.\s]\d{3})+")
_TOTAL = re.compile(r"(grand )?(total|sum|average|mean)s?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def plain_name(name: str) -> str:
    """A column's name in the form in which it is compared: `Wing Span` becomes `wing_span`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def read(path: str, wanted: Collection[str], decimal: str | None) -> tuple[list[str], list[list[str]]]:
    """The columns' plain names, and the rows. The header has the `wanted` names. Raises ValueError or OSError."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read()
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise ValueError(f'{path} is not UTF-8 text. In the spreadsheet, save it as "CSV UTF-8".') from None
    wanted = set(map(plain_name, wanted))
    tops = {one: _rows(path, text, one, _HEADER_WITHIN) for one in _SEPARATORS}
    headers = {one: header for one, top in tops.items() if (header := _header(top, wanted))}
    if not headers:
        seen = max((row for top in tops.values() for row in top), key=lambda row: row.filled, default=None)
        if seen is None:
            raise ValueError(f"{path} is empty.")
        missing = sorted(wanted.difference(map(plain_name, seen.cells)))
        raise ValueError(f"{path} has no column {listed(missing)}. Line {seen.line} has {listed(seen.cells, 20)}.")
    separator = _separator(path, headers, tops)
    rows = [row for row in _rows(path, text, separator) if row.line > headers[separator].line]
    header = headers[separator]
    names = list(map(plain_name, header.cells))
    _check_header(path, header, rows, wanted)
    columns = [at for at, name in enumerate(names) if name]
    used = [at for at in columns if not wanted or names[at] in wanted]
    _check_ends(path, rows, used)
    found = []
    for line, cells in (row for row in rows if row.cells != header.cells):
        if len(cells) <= columns[-1] or any(cells[len(names) :]):
            raise ValueError(
                f"Line {line} of {path} has {counted(len(cells), 'value')}, but the header on line {header.line} has"
                f" {len(columns)}. Put quotes around a value that holds {separator!r}, or remove the line."
            )
        for at in used:
            if decimal == "," and (_DECIMAL_COMMA.fullmatch(cells[at]) or _THOUSANDS.fullmatch(cells[at])):
                cells[at] = _with_a_point(cells[at])
            elif decimal is None and separator != "," and _DECIMAL_COMMA.fullmatch(cells[at]):
                raise ValueError(
                    f"Line {line} of {path} has {cells[at]}, in which the comma may be a decimal one. Pass --decimal ,"
                    f" to run it as {_with_a_point(cells[at])}, or --decimal . to leave it as it is."
                )
        found.append([cells[at] for at in columns])
    return [names[at] for at in columns], found


def _with_a_point(number: str) -> str:
    return re.sub(r"[.\s]", "", number).replace(",", ".")


def _rows(path: str, text: str, separator: str, most: int | None = None) -> list[_Row]:
    """The rows that are not empty. With `most` it is only a trial of the separator, and a bad quote is no error."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=most is None)
    rows: list[_Row] = []
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]) and not (line == 1 and cells[0].startswith("sep=")):
                rows.append(_Row(line, stripped))
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        if most is None:
            raise ValueError(f"Line {line} of {path} cannot be read: {error}. Is a quote missing?") from None
    return rows


def _header(top: list[_Row], wanted: set[str]) -> _Row | None:
    """The row among `top` that is the header, if any. A title is told from it by being narrower."""
    fitting = [row for row in top if wanted.issubset(map(plain_name, row.cells))]
    if len(fitting) > 1 and not wanted:  # a row of values may be the widest, if it has a stray separator
        widths = [row.filled for row in fitting]
        usual = max(set(widths), key=lambda width: (widths.count(width), width))
        return next(row for row in fitting if row.filled >= usual)
    return max(fitting, key=lambda row: row.filled, default=None)


def _separator(path: str, headers: dict[str, _Row], tops: dict[str, list[_Row]]) -> str:
    def fit(one: str) -> tuple[bool, bool, int]:
        header = headers[one]
        is_even = all(len(row.cells) == len(header.cells) for row in tops[one] if row.line > header.line)
        return header.filled > 1, is_even, -header.line if header.filled > 1 else 0

    best = [one for one in headers if fit(one) == max(map(fit, headers))]
    if len(best) > 1 and headers[best[0]].filled > 1:
        raise ValueError(
            f"The columns of {path} may be parted by {best[0]!r} or by {best[1]!r}. Put quotes around the values that"
            " hold the other, or name a column in the command."
        )
    return best[0]


def _check_ends(path: str, rows: list[_Row], used: list[int]) -> None:
    if len(rows) < 3:
        return
    first, last = rows[0], rows[-1]
    has_numbers = any(all(_NUMBER.fullmatch("".join(row.cells[at : at + 1])) for row in rows[1:]) for at in used)
    has_gap = any(cell in ("", "-") or cell[0] in "([" for cell in first.cells[used[0] : used[-1] + 1])
    if has_numbers and has_gap and not any(_NUMBER.fullmatch(cell) for cell in first.cells):
        raise ValueError(f"Line {first.line} of {path} has no numbers, and seems to hold units. Remove it.")
    if _TOTAL.fullmatch(next(filter(None, last.cells))) and last.filled < rows[-2].filled:
        raise ValueError(f"Line {last.line} of {path} seems to be a total, and no item. Remove it.")


def _check_header(path: str, header: _Row, rows: list[_Row], wanted: set[str]) -> None:
    names = [plain_name(cell) for cell in header.cells if cell]
    if twice := [name for name in names if names.count(name) > 1 and name in wanted]:
        raise ValueError(f"Line {header.line} of {path} has two columns named {twice[0]}.")
    if not wanted and any(map(_NUMBER.fullmatch, names)):
        raise ValueError(f"Line {header.line} of {path} has numbers, so it seems to be no header. Add one above it.")
    if not wanted and len(names) == 1 and rows and rows[0].line > header.line + 1:
        raise ValueError(
            f"Line {header.line} of {path} may be a title or the header. Name the column in the command, as {{name}}."
        )
