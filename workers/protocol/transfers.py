"""Transfers between hosts: what the coordinator and the two runners agree on, and the bytes that they pass."""

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from workers.protocol.parcel import Parcel, Ref, allocate
from workers.threads import Once

# What the coordinator and the two runners of a transfer agree on.
# The reader dials the holder, and they do the handshake, with the transfer's ticket as the cookie and the holder in the
# driver's role. The reader says at which byte to start. The holder sends records, each a length and that many bytes. An
# empty record says that it is itself still waiting for them.

LARGE = 1 << 20
"""The size from which a payload is large. A smaller one is not worth its own link, nor a copy for the whole host."""
START, RECORD = struct.Struct("!Q"), struct.Struct("!I")
STALL_SECONDS = 10.0
"""How long a holder may say nothing before its reader turns to another."""

Address = tuple[str, int] | bytes
"""A host and a port, or on the holder's own host the name of a Unix socket."""


class TransferSource(NamedTuple):
    ticket: str
    addresses: Sequence[Address]


class TransferEnding(enum.IntEnum):
    WHOLE = enum.auto()
    UNWANTED = enum.auto()
    UNREACHED = enum.auto()
    BROKEN = enum.auto()


class SharedParts:
    """Payloads that many workers ask for by name. A large one is answered with a shared value, so that it spreads."""

    def __init__(self) -> None:
        self._shared: dict[str, tuple[Parcel, Ref]] = {}

    def if_large(self, name: str, part: Any, share: Callable[[Parcel], Ref]) -> Any:
        if not isinstance(part, Parcel) or len(part) < LARGE:
            return part
        if name not in self._shared or self._shared[name][0] is not part:
            self._shared[name] = part, share(part)
        return self._shared[name][1]


def outline(parcel: Parcel) -> tuple[tuple[int, ...], Parcel]:
    """The sizes of a parcel's parts, and a parcel of its refs alone, which must pass the coordinator to be counted."""
    return tuple(map(len, parcel.parts)), Parcel([memoryview(b"-")], parcel.refs)


def spans(sizes: Sequence[int], start: int, end: int) -> Iterator[tuple[int, slice]]:
    """Where these bytes are, if parts of these sizes are laid end to end: in which parts, and where in each."""
    for number, size in enumerate(sizes):
        if start < size and end > 0:
            yield number, slice(max(start, 0), min(end, size))
        start, end = start - size, end - size


def pieces(parts: Sequence[memoryview], start: int, end: int) -> list[memoryview]:
    return [parts[number][span] for number, span in spans(list(map(len, parts)), start, end)]


# The bytes of a large payload. One thread appends them, while others pass on what is there.

Store = Callable[[int, slice, memoryview], None]
"""Writes a piece to this place in the part with this number."""


class Content:
    def __init__(self, parts: Sequence[memoryview], store: Store | None = None) -> None:
        """With no `store`, the parts hold all the content already."""
        self.parts, self._store = parts, store
        self._sizes = list(map(len, parts))
        self.size = sum(self._sizes)
        self.filled = 0 if store else self.size
        self.is_abandoned = False
        self._grown = Once()

    @classmethod
    def empty(cls, sizes: Sequence[int]) -> "Content":
        parts = list(map(allocate, sizes))
        return cls(parts, lambda number, span, piece: parts[number].__setitem__(span, piece))

    @property
    def is_whole(self) -> bool:
        return self.filled == self.size

    def append(self, data: memoryview) -> None:
        assert self._store is not None
        end = self.filled + len(data)
        for number, span in spans(self._sizes, self.filled, end):
            self._store(number, span, data[: span.stop - span.start])
            data = data[span.stop - span.start :]
        self.grow_to(end)

    def read(self, start: int, end: int) -> list[memoryview]:
        return pieces(self.parts, start, end)

    def grow_to(self, end: int) -> None:
        self.filled = end
        grown, self._grown = self._grown, Once()
        grown.settle()

    def abandon(self) -> None:
        self.is_abandoned = True
        self._grown.settle()

    def wait_beyond(self, position: int, seconds: float) -> None:
        grown = self._grown
        if self.filled <= position:
            grown.wait(seconds)
