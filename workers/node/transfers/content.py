"""The bytes of a large payload. One thread appends them, while others pass on what is there."""

from collections.abc import Callable, Sequence

from workers.once import Once
from workers.protocol.parcel import allocate
from workers.protocol.transfers import spans

Store = Callable[[int, slice, memoryview], None]
"""Writes a piece to this place in the part with this number."""


class Content:
    def __init__(self, parts: Sequence[memoryview], store: Store | None = None) -> None:
        """With no `store` it is whole."""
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
