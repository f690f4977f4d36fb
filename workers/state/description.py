"""The driver's state as it travels. A state never changes: a change in the driver makes a new one.

Stored jobs are run by the release that stored them, so nothing here is a format that later releases must read.
"""

import enum
import itertools
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from workers.protocol.parcel import Payload
from workers.serialize.homes import Path

NO_ROOM = "cannot be copied for the workers"
"""In a `Scope.obstacle`, if the script lacks the memory. A call that needs such a value fails."""
_INLINE_BYTES = 2048
_alive: "weakref.WeakValueDictionary[int, Part]" = weakref.WeakValueDictionary()
followed: dict[str, Callable[[], Iterable[Path]]] = {}
"""In a process that follows a driver: for each project module, what gives the paths that differ from its import."""

Reference = bytes | int
"""A small payload itself, or the number by which a worker fetches a larger one if it needs it."""


def _count_afresh() -> None:
    """From a random start, since the workers of a named cluster follow several scripts."""
    global _numbers
    _numbers = itertools.count((int.from_bytes(os.urandom(4)) >> 2 << 32) + 1)


_numbers: Iterator[int]
_count_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_afresh)


def fresh_number() -> int:
    return next(_numbers)


class Part:
    """A payload that can be fetched by its number for as long as a call, a later state or an import refers to it."""

    def __init__(self, payload: Payload, refers_to: Iterable["Part"] = (), *, private: bool = False) -> None:
        self.number = fresh_number()
        self.payload = payload
        self.refers_to = tuple(refers_to)
        self.private = private
        """It may hold secrets, so a job stores it apart."""
        _alive[self.number] = self

    @property
    def reference(self) -> Reference:
        if isinstance(self.payload, bytes) and len(self.payload) <= _INLINE_BYTES and not self.private:
            return self.payload
        return self.number


class How(enum.Enum):
    ASSIGNED = "assigned"
    """Or deleted, if the value is `Absent`."""
    REFILLED = "changed in place"
    UNSURE = "as it was when its module was first seen, which was some time after the import"


class Change(NamedTuple):
    number: int
    how: How
    value: Reference | None
    """None if it cannot be sent."""
    summary: bytes | None = None
    """For a worker to tell whether its own value is the same. Given unless the value is sure to be applied."""
    importers: frozenset[str] = frozenset()
    """The modules whose import made this change, if the script did not. A worker that has them has made it too."""


class Scope(NamedTuple):
    """What has changed in one group of settings, or in one module."""

    changes: dict[Path, Change]
    obstacle: str = ""
    """Why none of a module's changes follow."""
    paths: frozenset[Path] | None = None
    """All that a module had when it was first seen, if the script may have deleted some before."""
    untouched: bool = False
    """Whether the script had done nothing but import by then."""
    set_up_by: tuple[tuple[str, str], ...] = ()
    """Names that have changed, each with the function that sets it up once in every process. They do not follow."""


class Origin(NamedTuple):
    """A file that was loaded by its path under the name of an earlier module."""

    number: int
    location: tuple[str, str | None, tuple[str, ...] | None]
    source: Reference


class Description(NamedTuple):
    settings: dict[str, tuple[int, Reference]]
    """By topic, the number of its pickled `Scope`, and that itself."""
    modules: dict[str, tuple[int, Reference]]
    origins: dict[str, Origin]
    registrars: dict[str, frozenset[str]]
    """Project modules whose import registers something with others, and those others."""
    unused: dict[str, frozenset[str]]
    """Modules that the script imports and never mentions again, with the packages that they build on."""
    destinations: frozenset[tuple[str, str]]
    """Where the driver's log handlers write, each with its logger."""


def part_of(described: Scope | Description, refers_to: Iterable[Part], *, private: bool = False) -> Part:
    return Part(pickle.dumps(described, 5), refers_to, private=private)


def part_numbered(number: int) -> Part | None:
    return _alive.get(number)


def payload_of(number: int) -> Payload | None:
    part = part_numbered(number)
    return None if part is None else part.payload
