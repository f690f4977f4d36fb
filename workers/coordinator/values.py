"""What handles and channels stand for. These live on the driver's loop, until nobody holds them."""

import itertools
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from workers.coordinator.loop import Changes
from workers.errors import ChannelClosed
from workers.protocol.parcel import Parcel, Payload, Ref

if TYPE_CHECKING:
    from workers.client.local import Hub
    from workers.coordinator.core.membership import Worker

_keys = itertools.count(1)


class Cached(Ref):
    """An object of which processes keep a value in `Client.values`. They are told when it goes."""

    def __init__(self, hub: "Hub") -> None:
        super().__init__(next(_keys), hub)
        self.users: set[int] = set()
        weakref.finalize(self, hub.forget_value, self.key, self.users).atexit = False


class Shared(Cached):
    def __init__(self, hub: "Hub", payload: Payload) -> None:
        super().__init__(hub)
        self.payload = payload
        self._copies: dict[str, dict[Worker, tuple[int, Any]]] = {}
        """By host: the runners that have a copy which others can map, or are making one (with no location yet)."""
        self._changes = Changes()

    async def locate(self, asker: "Worker") -> tuple[Any, Payload]:
        """Where a copy is on the asker's host, and a payload with only the refs. Or None, and the whole payload."""
        assert isinstance(self.payload, Parcel)
        copies = self._copies.setdefault(asker.identity.host, {})
        while True:
            for worker, (generation, location) in list(copies.items()):
                if worker is asker or generation != worker.line.generation:
                    del copies[worker]
                elif location is not None:
                    return location, Parcel([memoryview(b"-")], self.payload.refs)
            if not copies:
                copies[asker] = (asker.line.generation, None)
                return None, self.payload
            await self._changes.until(lambda: not copies or any(copy[1] for copy in copies.values()), 0.5)

    def note_copy(self, worker: "Worker", location: Any) -> None:
        copies = self._copies.setdefault(worker.identity.host, {})
        if location is None:
            copies.pop(worker, None)
        else:
            copies[worker] = (worker.line.generation, location)
        self._changes.announce()


class Channel(Ref):
    """Waiters are served in order. None changes anything after its last `await`, so a cancelled one has no effect."""

    def __init__(self, hub: "Hub", capacity: int) -> None:
        super().__init__(next(_keys), hub)
        self._capacity = capacity
        self._items: deque[Payload] = deque()
        self._takers = 0
        self._closed = False
        self._changes = Changes()

    async def put(self, item: Payload, timeout: float | None) -> None:
        # With no capacity, an item goes in only for a taker that is waiting.
        if not await self._changes.until(
            lambda: self._closed or len(self._items) < (self._capacity or self._takers), timeout
        ):
            raise TimeoutError(f"The channel stayed full for {timeout:g} s.")
        if self._closed:
            raise ChannelClosed("The channel is closed.")
        self._items.append(item)
        self._changes.announce()

    async def take(self, timeout: float | None, remove: bool) -> Payload:
        self._takers += 1
        if not self._capacity:
            self._changes.announce()
        try:
            if not await self._changes.until(lambda: self._closed or self._items, timeout):
                raise TimeoutError(f"The channel stayed empty for {timeout:g} s.")
        finally:
            self._takers -= 1
        if not self._items:
            raise ChannelClosed("The channel is closed, and empty.")
        if not remove:
            return self._items[0]
        self._changes.announce()
        return self._items.popleft()

    def restore(self, item: Payload) -> None:
        """Its taker was interrupted as it arrived."""
        self._items.appendleft(item)
        self._changes.announce()

    def close(self) -> None:
        self._closed = True
        self._changes.announce()
