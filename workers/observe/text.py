"""Amounts, names and calls as short text that cannot control a terminal."""

import dataclasses
import itertools
import re
import reprlib
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

# Times, sizes and names as people read them.


def duration(seconds: float) -> str:
    if not seconds:
        return "0 s"
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def long_duration(seconds: float) -> str:
    """A duration with the unit spelt out, for a sentence."""
    if seconds < 1:
        return "under a second"
    if seconds < 120:
        return counted(round(seconds), "second")
    return counted(round(seconds / 60), "minute") if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def listed(names: list[str], most: int = 5) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def size(count: float) -> str:
    """A number of bytes in the units that schedulers use, which are powers of 1024."""
    return f"{count / 2**20:.0f}M" if count < 10_000 << 20 else f"{count / 2**30:.1f}G"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


_OF_WRITING = "\u00a0\u200c\u200d\u202f\u3000"
"""Spaces and joiners that Python calls unprintable, and that French, Persian, Hindi or Japanese text needs."""


def printable(text: str) -> str:
    """The text with unprintable characters escaped. A name or an error may hold what a terminal would obey."""
    return "".join(letter if letter.isprintable() or letter in _OF_WRITING else repr(letter)[1:-1] for letter in text)


# Showing what a job or its user wrote, without letting it control the terminal.


def as_text(text: str) -> str:
    """Like `printable`, but it keeps line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text)


# A call as short text, for messages and tables: `summarize('data/s07.csv')`.

_LONGEST_CALL = 200
_LONGEST_VALUE = 100
_MOST_MEMBERS = 6


def describe_call(name: str, args: Sequence[object]) -> str:
    """A call as one line of at most 200 characters. It never raises, and reads only the start of a large argument."""
    described = ", ".join(map(_Brief().repr, itertools.islice(args, _LONGEST_CALL // 2)))
    name = _shortened(name, _LONGEST_VALUE)
    return f"{name}({_shortened(described, _LONGEST_CALL - len(name) - 2)})"


def describe_value(value: object) -> str:
    return _shortened(_Brief().repr(value), _LONGEST_CALL)


def name_the_item(error: BaseException, function: str, index: int, args: Sequence[object] | None) -> None:
    """Give a map's error `.item`, `.inputs` and a note. They are set through `vars`, since the error may be frozen.

    `args` is None where they cannot be read.
    """
    notes = vars(error).setdefault("__notes__", [])
    is_from_an_inner_map = any(str(note).startswith("This was item ") for note in notes)
    for name, value in (("item", index), ("inputs", None if args is None else tuple(args))):
        if is_from_an_inner_map or not hasattr(error, name):  # the error's own attribute of that name stays
            vars(error)[name] = value
    call = "" if args is None else f" The call was {describe_call(function, args)}"
    notes.append(f"This was item {index} of the map.{call}")


def _shortened(text: str, most: int) -> str:
    if not (text := text[: most + 1]).isprintable():
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return text if len(text) <= most else f"{text[: most - 3]}..."


class _Brief(reprlib.Repr):
    """A short `repr` that reads only the start of a value.

    By itself reprlib sorts a whole dict or set, and takes the whole `repr` of any type that it does not know.
    """

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring = 3, _LONGEST_VALUE

    def repr1(self, x: Any, level: int) -> str:
        try:
            return self._describe(x, level)
        except Exception:
            return f"<{type(x).__name__}>"

    def _describe(self, x: Any, level: int) -> str:
        kind = type(x).__name__
        if isinstance(x, str):
            return self.repr_str(str.__str__(x), level) if len(x) > _LONGEST_VALUE else repr(x)
        if isinstance(x, bytes | bytearray):
            return repr(x[: _MOST_MEMBERS * 4]) + "..." * (len(x) > _MOST_MEMBERS * 4)
        if type(x) in (list, tuple):
            return super().repr1(x, level)
        if isinstance(shape := getattr(x, "shape", None), tuple) and shape:
            return f"<{kind} of shape {tuple(shape)}>"
        if isinstance(x, Mapping):
            pairs = (f"{self.repr1(key, level - 1)}: {self.repr1(value, level - 1)}" for key, value in x.items())
            return f"{{{_some(pairs, level)}}}"
        if (fields := _fields(x)) is not None:
            return f"{kind}({_some((f'{name}={self.repr1(value, level - 1)}' for name, value in fields), level)})"
        if isinstance(x, set | frozenset) and x:
            return f"{{{_some((self.repr1(member, level - 1) for member in x), level)}}}"
        if isinstance(x, Collection) and not isinstance(x, range) and shape is None and len(x):
            return f"<{kind} of {len(x)}>"
        if isinstance(x, int) and x.bit_length() > 3 * _LONGEST_VALUE:
            return f"<int of {x.bit_length()} bits>"
        return _shortened(" ".join(repr(x)[: 10 * _LONGEST_VALUE].splitlines()), _LONGEST_VALUE)


def _fields(x: Any) -> Iterable[tuple[str, object]] | None:
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return ((field.name, getattr(x, field.name)) for field in dataclasses.fields(x) if field.repr)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return zip(x._fields, x, strict=False)
    return vars(x).items() if isinstance(x, types.SimpleNamespace) else None


def _some(texts: Iterable[str], level: int) -> str:
    if level <= 0:
        return "..."
    first = list(itertools.islice(texts, _MOST_MEMBERS + 1))
    return ", ".join(first[:_MOST_MEMBERS] + ["..."] * (len(first) > _MOST_MEMBERS))
