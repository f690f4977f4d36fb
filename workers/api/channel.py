"""Channels: queues that any process can use. Their items wait in the coordinator."""

import operator
from collections.abc import Iterator
from typing import Any, Generic, TypeVar, cast

from workers.client.base import Reply, current
from workers.client.holders import Holder
from workers.client.options import Duration, time_limit
from workers.client.packing import pack_value, unpack_value
from workers.client.state import waits_of
from workers.errors import ChannelClosed, WorkersError
from workers.protocol import requests
from workers.protocol.parcel import private_copy
from workers.threads import Once, on_main_thread

T = TypeVar("T")
_SETTLE_SECONDS = 1.0


class RemoteChannel(Holder, Generic[T]):
    """A first-in, first-out queue of up to `capacity` items, which can be passed to any process of the cluster.

    With capacity 0, `put` waits for a taker. Iterating takes items until the channel is closed and empty.

    Raises:
        ValueError: `capacity` is negative.

    `timeout=0` does not wait. A taker that is interrupted, times out or dies while it waits takes nothing. An item
    that was already on its way to a process is lost if that process dies.
    """

    def __init__(self, capacity: int = 1) -> None:
        if operator.index(capacity) < 0:
            raise ValueError(f"capacity cannot be negative, as {capacity} is")
        self._hold_first(current().ask(requests.OpenChannel(operator.index(capacity))))
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        waits_of(self._client).note_channel(self)

    def put(self, item: T, timeout: Duration | None = None) -> None:
        """Add a copy of `item`, waiting for room. Raises TimeoutError, ChannelClosed or pickle.PicklingError."""
        request = requests.Put(self._ref, pack_value(self._client, "The item", item), *self._terms(timeout))
        self._blocked(request, Reply())

    def take(self, timeout: Duration | None = None) -> T:
        """Remove and return the oldest item, waiting for one. Raises TimeoutError or ChannelClosed."""
        request, reply = requests.Take(self._ref, True, *self._terms(timeout)), Reply()
        try:
            return cast(T, unpack_value("The item", self._blocked(request, reply)))
        except BaseException as error:
            # An item that cannot be loaded would, if put back, block the channel for good.
            if not isinstance(error, WorkersError):
                self._give_up(reply)
            raise

    def _give_up(self, reply: Reply) -> None:
        """Withdraw a `take`, and return its item to the front if one comes all the same."""
        restored = Once()

        def restore() -> None:
            if reply.outcome()[1] is None:
                self._client.tell(requests.Restore(self._ref, reply.result()))
            restored.settle()

        reply.listen(restore)
        self._client.abandon(reply)
        restored.wait(_SETTLE_SECONDS)  # so that no item put from now on goes its way first

    def peek(self, timeout: Duration | None = None) -> T:
        """Return the oldest item and leave it, waiting for one. Raises TimeoutError or ChannelClosed."""
        payload = self._blocked(requests.Take(self._ref, False, *self._terms(timeout)), Reply())
        return cast(T, unpack_value("The item", private_copy(payload)))

    def _terms(self, timeout: Duration | None) -> tuple[float | None, bool, int | None]:
        """How long this thread will wait, and what its wait holds up."""
        return time_limit(timeout, zero=True), on_main_thread(), self._client.serving()

    def _blocked(self, request: requests.Put | requests.Take, reply: Reply) -> Any:
        waits = waits_of(self._client)
        try:
            waits.note_blocked(request.timeout is None)
            self._client.exchange(reply, request)
            return reply.result()
        except BaseException:
            self._client.abandon(reply)
            raise
        finally:
            waits.note_blocked(False)

    def close(self) -> None:
        """Refuse further items. Those it holds can still be taken."""
        self._client.ask(requests.CloseChannel(self._ref))

    def __iter__(self) -> Iterator[T]:
        while True:
            try:
                item = self.take()
            except ChannelClosed:
                return
            yield item

    def __repr__(self) -> str:
        return f"<RemoteChannel {self._ref.key}>"
