"""Which hosts cannot reach each other. A few failures speak for a whole group, or each host would try every other."""

from collections import Counter
from typing import NamedTuple


class Place(NamedTuple):
    host: str
    group: str


_Pair = tuple[tuple[str, str], tuple[str, str]]


class Reach:
    def __init__(self) -> None:
        self._failures: Counter[_Pair] = Counter()
        self._proven: set[_Pair] = set()

    def note(self, reader: Place, holder: Place, reached: bool) -> None:
        pairs = _pairs(reader, holder)
        if reached:
            self._proven.update(pairs)
        elif not self._failures[exact := next(iter(pairs))] or exact in self._proven:
            self._proven.discard(exact)
            self._failures.update(pairs.keys())

    def is_barred(self, reader: Place, holder: Place) -> bool:
        pairs = _pairs(reader, holder).items()
        return any(self._failures[pair] >= enough and pair not in self._proven for pair, enough in pairs)


def _pairs(reader: Place, holder: Place) -> dict[_Pair, int]:
    """Each with the failures that bar it, if it has never worked. One walled-in host must not bar its whole group."""
    from_host, to_host = ("host", reader.host), ("host", holder.host)
    if from_host == to_host:  # that needs no network, and says nothing about it
        return {(from_host, to_host): 1}
    from_group, to_group = ("group", reader.group), ("group", holder.group)
    return {(from_host, to_host): 1, (from_host, to_group): 2, (from_group, to_host): 2, (from_group, to_group): 5}
