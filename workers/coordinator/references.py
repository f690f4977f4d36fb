"""The driver's objects that one runner holds. Python's own reference counts do the rest: an object lives while a
handle in the driver, a payload on its way or some runner's holdings refer to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from workers.protocol.parcel import Ref


@dataclass
class _Holding:
    ref: Ref
    outward: int = 0
    """Mentions sent to the runner, less those it has released."""
    inward: int = 0
    """Mentions received from the runner, less those it has declared. They travel on two lanes, in no fixed order."""


class Holdings:
    def __init__(self) -> None:
        self._held: dict[int, _Holding] = {}

    def __iter__(self) -> Iterator[Ref]:
        return (holding.ref for holding in self._held.values())

    def sending(self, ref: Ref) -> int:
        self._held.setdefault(ref.key, _Holding(ref)).outward += 1
        return ref.key

    def received(self, key: int) -> Ref:
        ref = self._held[key].ref
        self.release(key, 0, -1)
        return ref

    def release(self, key: int, received: int, sent: int) -> None:
        holding = self._held[key]
        holding.outward -= received
        holding.inward -= sent
        if not holding.outward and not holding.inward:
            del self._held[key]

    def clear(self) -> None:
        self._held.clear()
