"""Channels: queues that any process can use. Their items wait in the driver."""

import operator
from collections.abc import Iterator
from typing import Any, Generic, TypeVar, cast

from workers.context import Context, current
from workers.errors import ChannelClosed
from workers.parallel.packing import pack_value, unpack_value
from workers.wire.parcel import Anchor, Payload, private_copy

T = TypeVar("T")


class RemoteChannel(Generic[T]):
    """A first-in, first-out queue of up to `capacity` items, which can be passed to any process of the cluster.

    With capacity 0, `put` waits for a taker. Iterating takes items until the channel is closed and empty.

    Raises:
        ValueError: `capacity` is negative.
    """

    def __init__(self, capacity: int = 1) -> None:
        if operator.index(capacity) < 0:
            raise ValueError(f"capacity cannot be negative, as {capacity} is")
        self._anchor: Anchor = current().ask("channel", operator.index(capacity))

    @property
    def _context(self) -> Context:
        return cast(Context, self._anchor.context)

    def put(self, item: T, timeout: float | None = None) -> None:
        """Add a copy of `item`, waiting for room. Raises TimeoutError, ChannelClosed or pickle.PicklingError."""
        self._context.ask("put", self._anchor, pack_value("The item", item), _seconds(timeout))

    def take(self, timeout: float | None = None) -> T:
        """Remove and return the oldest item, waiting for one. Raises TimeoutError or ChannelClosed."""

        def restore(payload: Payload) -> None:
            self._context.tell("restore", self._anchor, payload)

        payload = self._context.ask("take", self._anchor, _seconds(timeout), True, undo=restore)
        return cast(T, unpack_value("The item", payload))

    def peek(self, timeout: float | None = None) -> T:
        """Return the oldest item and leave it, waiting for one. Raises TimeoutError or ChannelClosed."""
        payload = self._context.ask("take", self._anchor, _seconds(timeout), False)
        return cast(T, unpack_value("The item", private_copy(payload)))

    def close(self) -> None:
        """Refuse further items. Those it holds can still be taken."""
        self._context.ask("close_channel", self._anchor)

    def __iter__(self) -> Iterator[T]:
        while True:
            try:
                item = self.take()
            except ChannelClosed:
                return
            yield item

    def __deepcopy__(self, memo: Any) -> "RemoteChannel[T]":
        return self

    def __repr__(self) -> str:
        return f"<RemoteChannel {self._anchor.key}>"


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else float(timeout)
