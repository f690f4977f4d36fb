"""The driver's objects that one runner holds. Python's own reference counts do the rest: an object lives while a
handle in the driver, a payload on its way or some runner's holdings refer to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from workers.wire.parcel import Anchor


@dataclass
class _Holding:
    anchor: Anchor
    outward: int = 0
    """Mentions sent to the runner, less those it has released."""
    inward: int = 0
    """Mentions received from the runner, less those it has declared. They travel on two lanes, in no fixed order."""


class Holdings:
    def __init__(self) -> None:
        self._held: dict[int, _Holding] = {}

    def __iter__(self) -> Iterator[Anchor]:
        return (holding.anchor for holding in self._held.values())

    def sending(self, anchor: Anchor) -> int:
        self._held.setdefault(anchor.key, _Holding(anchor)).outward += 1
        return anchor.key

    def received(self, key: int) -> Anchor:
        anchor = self._held[key].anchor
        self.release(key, 0, -1)
        return anchor

    def release(self, key: int, received: int, sent: int) -> None:
        holding = self._held[key]
        holding.outward -= received
        holding.inward -= sent
        if not holding.outward and not holding.inward:
            del self._held[key]

    def clear(self) -> None:
        self._held.clear()
