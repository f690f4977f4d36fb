"""Whether some objects still hold the very same members. This is asked before every call, so C does the work."""

import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers import cpython
from workers.serialize.pickling import ATOMS

PLAIN = frozenset({list, tuple, set, frozenset, dict})
_CHANGEABLE = frozenset({list, set, dict})
_LOOKS_BEFORE_SHORTCUT = 2
_JOINED_AT_ONCE = 128
"""How many holders' memory is joined at once.

Many more would need fresh pages from the system at each look, which takes several times as long.
"""

Reader = Callable[[], Iterable[Any]]


def plain_holders(value: Any) -> list[Any] | None:
    """The lists, sets and dicts in a value that is only numbers and texts in plain containers. Otherwise None."""
    if type(value) not in PLAIN:
        return None
    holders, level = {id(value): value}, [value]
    while level:
        if not (kinds := set(map(type, members := gc.get_referents(*level)))) <= ATOMS | PLAIN:
            return None
        inner = () if kinds <= ATOMS else itertools.compress(members, map(PLAIN.__contains__, map(type, members)))
        level = [holders.setdefault(id(one), one) for one in inner if id(one) not in holders]
    return [one for one in holders.values() if type(one) in _CHANGEABLE]


class Places:
    """A test that objects still hold the same members.

    It watches all that the garbage collector sees in `holders`. Each reader gives further members.
    """

    def __init__(self, holders: list[Any], readers: Sequence[Reader] = ()) -> None:
        self.holders, self.readers = holders, readers
        shown = list(map(cpython.shows_changes_in_itself, holders))
        self._inline = _Members(list(itertools.compress(holders, shown)), ())
        self._others = _Members(list(itertools.compress(holders, map(operator.not_, shown))), readers)
        self._looks = 0
        self._memory: tuple[list[list[Any]], list[bytes] | None] = [], None

    def are_unchanged(self) -> bool:
        views, earlier = self._memory
        if earlier is None or not all(map(operator.eq, map(b"".join, views), earlier)):
            self._looks += 1
            if self._looks == _LOOKS_BEFORE_SHORTCUT:
                each = cpython.memory_of(self._inline.holders)
                views = [each[at : at + _JOINED_AT_ONCE] for at in range(0, len(each), _JOINED_AT_ONCE)]
            now = list(map(b"".join, views))  # first, so that a change made meanwhile shows next time
            if not self._inline.are_unchanged():
                return False
            if sum(map(len, views)) == len(self._inline.holders):
                self._memory = views, now
        return self._others.are_unchanged()


class _Members:
    def __init__(self, holders: list[Any], readers: Sequence[Reader]) -> None:
        self.holders, self._readers = holders, readers
        self._containers = [one for one in holders if type(one) in _CHANGEABLE]
        self._dicts = [one for one in self._containers if type(one) is dict]
        self._held = self._read()  # which keeps their addresses from being used again
        self._state = list(map(len, self._containers)), cpython.addresses_in(self._held)

    def are_unchanged(self) -> bool:
        if not (self.holders or self._readers):
            return True
        return self._state == (list(map(len, self._containers)), cpython.addresses_in(self._read()))

    def _read(self) -> list[Any]:
        members = gc.get_referents(*self.holders)
        for keys in self._dicts:  # the collector passes over keys that are strings
            members += keys
        for read in self._readers:
            members += read()
            members.append(self._readers)  # or a member could move from one to the next unseen
        return members
