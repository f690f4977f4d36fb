"""Channels: queues that any process can use. Their items wait in the driver."""

import concurrent.futures
import math
import operator
from collections.abc import Iterator
from typing import Any, Generic, TypeVar, cast

from workers.api.holders import Holder
from workers.api.packing import pack_value, unpack_value
from workers.client.base import Request, current
from workers.errors import ChannelClosed, WorkersError
from workers.protocol.parcel import private_copy
from workers.waits import result_of

T = TypeVar("T")
_SETTLE_SECONDS = 1.0


class RemoteChannel(Holder, Generic[T]):
    """A first-in, first-out queue of up to `capacity` items, which can be passed to any process of the cluster.

    With capacity 0, `put` waits for a taker. Iterating takes items until the channel is closed and empty.

    Raises:
        ValueError: `capacity` is negative.
    """

    def __init__(self, capacity: int = 1) -> None:
        if operator.index(capacity) < 0:
            raise ValueError(f"capacity cannot be negative, as {capacity} is")
        self._hold_first(current().ask("channel", operator.index(capacity)))

    def put(self, item: T, timeout: float | None = None) -> None:
        """Add a copy of `item`, waiting for room. Raises TimeoutError, ChannelClosed or pickle.PicklingError."""
        self._client.ask("put", self._ref, pack_value("The item", item), _seconds(timeout))

    def take(self, timeout: float | None = None) -> T:
        """Remove and return the oldest item, waiting for one. Raises TimeoutError or ChannelClosed."""
        seconds, request = _seconds(timeout), Request()
        try:
            self._client.send(request, "take", self._ref, seconds, True)
            return cast(T, unpack_value("The item", result_of(request)))
        except BaseException as error:
            # An item that cannot be loaded would, if put back, block the channel for good.
            if not isinstance(error, WorkersError):
                self._give_up(request)
            raise

    def _give_up(self, request: Request) -> None:
        """Withdraw a `take`, and return its item to the front if one came all the same."""

        def restore(done: "concurrent.futures.Future[Any]") -> None:
            if done.exception() is None:
                self._client.tell("restore", self._ref, done.result())

        request.add_done_callback(restore)
        self._client.abandon(request)
        concurrent.futures.wait([request], _SETTLE_SECONDS)  # so that no item put from now on goes its way first

    def peek(self, timeout: float | None = None) -> T:
        """Return the oldest item and leave it, waiting for one. Raises TimeoutError or ChannelClosed."""
        payload = self._client.ask("take", self._ref, _seconds(timeout), False)
        return cast(T, unpack_value("The item", private_copy(payload)))

    def close(self) -> None:
        """Refuse further items. Those it holds can still be taken."""
        self._client.ask("close_channel", self._ref)

    def __iter__(self) -> Iterator[T]:
        while True:
            try:
                item = self.take()
            except ChannelClosed:
                return
            yield item

    def __repr__(self) -> str:
        return f"<RemoteChannel {self._ref.key}>"


def _seconds(timeout: float | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, str) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds from 0, not {timeout!r}")
    return float(timeout)
