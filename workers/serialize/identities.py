"""Remembering things about objects that cannot be referred to weakly, and about types."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_FIRST_PRUNING = 64
_HELD_BY_THE_TABLE = 2
"""The references that `sys.getrefcount` sees to an object that nothing else holds: its entry's, and its argument."""


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(function)


class Identities(Generic[T]):
    """Holds each object, so that its id is not reused, and lets go some time after everything else has."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, T]] = {}
        self._prune_at = _FIRST_PRUNING

    def get(self, key: object) -> T | None:
        entry = self.entries.get(id(key))
        return None if entry is None else entry[1]

    def put(self, key: object, value: T) -> T:
        if len(self.entries) >= self._prune_at:
            self.prune()
        self.entries[id(key)] = key, value
        return value

    def discard(self, key: object) -> None:
        self.entries.pop(id(key), None)

    def prune(self) -> None:
        for number, entry in self.entries.copy().items():
            if sys.getrefcount(entry[0]) <= _HELD_BY_THE_TABLE:
                self.entries.pop(number, None)
        self._prune_at = max(_FIRST_PRUNING, 2 * len(self.entries))
