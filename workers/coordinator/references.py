"""The coordinator's values that one client holds. Python's own reference counts do the rest: an object lives while a
handle in the driver, a payload on its way or some runner's references refer to it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from workers.protocol.parcel import Ref


@dataclass
class _Count:
    ref: Ref
    outward: int = 0
    """Mentions sent to the runner, less those it has released."""
    inward: int = 0
    """Mentions received from the runner, less those it has declared. They travel on two lanes, in no fixed order."""


class References:
    def __init__(self) -> None:
        self._held: dict[int, _Count] = {}
        self._first_counted = 0

    def inherit(self, first_own_key: int, find: Callable[[int], Ref]) -> None:
        """The counts of lower keys died with an earlier coordinator, so this client does not keep those alive."""
        self._first_counted, self._find = first_own_key, find

    def __iter__(self) -> Iterator[Ref]:
        return (count.ref for count in self._held.values())

    def sending(self, ref: Ref) -> int:
        if ref.key >= self._first_counted:
            self._held.setdefault(ref.key, _Count(ref)).outward += 1
        return ref.key

    def received(self, key: int) -> Ref:
        if key < self._first_counted:
            return self._find(key)
        ref = self._held[key].ref
        self.release(key, 0, -1)
        return ref

    def release(self, key: int, received: int, sent: int) -> None:
        if key < self._first_counted:
            return
        count = self._held[key]
        count.outward -= received
        count.inward -= sent
        if not count.outward and not count.inward:
            del self._held[key]

    def clear(self) -> None:
        self._held.clear()
