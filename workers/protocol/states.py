"""State machines: an enum, and one table of the moves that it allows."""

from collections.abc import Collection, Mapping
from typing import TypeVar

S = TypeVar("S")


def moved(table: Mapping[S, Collection[S]], old: S, new: S) -> S:
    if new not in table[old]:
        raise AssertionError(f"{old!r} cannot become {new!r}")
    return new
