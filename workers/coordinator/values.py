"""What shared values and channels stand for. They live on the coordinator's loop, until nobody holds them."""

import asyncio
import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from workers.coordinator.core.locality import Located
from workers.coordinator.loop import Changes
from workers.coordinator.peers import Peer
from workers.errors import ChannelClosed
from workers.protocol.bundles import bundle, refs_of
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.protocol.transfers import LARGE, outline
from workers.threads import when_collected

CHANNEL, KEPT = "channel", "kept"
"""What the head of a value's stored contents begins with."""


class HeldValue(Ref):
    keys: ClassVar[Iterator[int]] = itertools.count(1)
    _alive: dict[int, "weakref.ref[HeldValue]"] = {}  # noqa: RUF012

    def __init__(self, client: object, forget: Callable[[int, set[int]], object], key: int = 0) -> None:
        """`forget` hears, on any thread, that it has gone, and which workers had a copy."""
        super().__init__(key or next(HeldValue.keys), client)
        self.users: set[int] = set()
        self._changes = Changes()
        HeldValue._alive[self.key] = weakref.ref(self)
        when_collected(self, HeldValue._alive.pop, self.key, None)
        when_collected(self, forget, self.key, self.users)

    @staticmethod
    def with_key(key: int) -> Ref | None:
        alive = HeldValue._alive.get(key)
        return None if alive is None else alive()

    @property
    def payloads(self) -> Iterable[Payload]:
        return ()

    @staticmethod
    def reachable_from(refs: Iterable[Ref]) -> Iterator["HeldValue"]:
        """These values and all that they mention. Each is looked into only after it has been yielded."""
        seen = set(pending := list(refs))
        for value in pending:
            if isinstance(value, HeldValue):
                yield value
                inner = {ref for payload in value.payloads for ref in refs_of(payload)} - seen
                seen |= inner
                pending += inner

    @property
    def is_inside_another(self) -> bool:
        others = (other for alive in list(HeldValue._alive.values()) if (other := alive()) is not None)
        return any(isinstance(one, Parcel) and self in one.refs for other in others for one in other.payloads)


class CallOrigin(HeldValue):
    """The worker's call in which a held-back call was made. That may have ended by the time the other is sent."""

    ticket = state = 0
    caller: Any = None


class Shared(HeldValue, Located):
    def __init__(
        self, client: object, forget: Callable[[int, set[int]], object], payload: Payload, key: int = 0
    ) -> None:
        super().__init__(client, forget, key)
        self.payload, self.size = payload, len(payload)
        self._copies: dict[str, dict[Peer, Any]] = {}
        """By host: the runners that have a copy which others can map, or are making one (with no location yet)."""

    @property
    def payloads(self) -> Iterable[Payload]:
        return (self.payload,)

    async def locate(self, asker: Peer, is_remote: bool) -> tuple[Any, tuple[int, ...] | None, Payload]:
        """See `requests.Locate`. On the coordinator's own host, one copy is worth having only for its buffers."""
        payload = self.payload
        if asker.worker is None or not isinstance(payload, Parcel):
            return None, None, payload
        if sum(map(len, payload.parts if is_remote else payload.parts[1:])) < LARGE:
            return None, None, payload
        copies = self._copies.setdefault(asker.worker.host, {})
        while True:
            for peer, location in list(copies.items()):
                if peer is asker or peer.is_gone:
                    del copies[peer]
                elif location is not None:
                    return location, *outline(payload)
            if not copies:
                copies[asker] = None
                return None, *outline(payload)
            await self._changes.until(lambda: not copies or any(copies.values()), 0.5)

    def note_copy(self, peer: Peer, location: Any) -> None:
        assert peer.worker is not None
        copies = self._copies.setdefault(peer.worker.host, {})
        if location is None:
            copies.pop(peer, None)
        else:
            copies[peer] = location
        self._changes.announce()


_Waiters = OrderedDict[asyncio.Future[Any], Any]


class Channel(HeldValue):
    """Waiters are served in order. Each has its effect as its future is settled, so a cancelled one has none."""

    before_change: Callable[[], None] | None = None
    """Called once, so that a copy on disk does not outlive what it holds."""

    def __init__(
        self, client: object, capacity: int, closed: bool = False, items: Iterable[Payload] = (), key: int = 0
    ) -> None:
        super().__init__(client, lambda key, users: None, key)
        self._capacity, self._closed, self._items = capacity, closed, deque(items)
        self._putters: _Waiters = OrderedDict()
        """Each with its item."""
        self._takers: _Waiters = OrderedDict()
        """Each with whether it removes the item."""

    @property
    def contents(self) -> Parcel:
        return bundle((CHANNEL, self._capacity, self._closed), self._items)

    def _change(self) -> None:
        if (notify := self.before_change) is not None:
            self.before_change = None
            notify()

    @property
    def payloads(self) -> Iterable[Payload]:
        return self._items

    def put(self, item: Payload, timeout: float | None) -> asyncio.Future[None]:
        return self._join(self._putters, item, timeout, "full")

    def take(self, timeout: float | None, remove: bool) -> asyncio.Future[Payload]:
        return self._join(self._takers, remove, timeout, "empty")

    def restore(self, item: Payload) -> None:
        """Its taker was interrupted as it arrived."""
        self._change()
        self._items.appendleft(item)
        self._serve_waiters()

    def close(self) -> None:
        self._change()
        self._closed = True
        self._serve_waiters()

    def _join(self, waiters: _Waiters, detail: Any, timeout: float | None, obstacle: str) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        waiters[waiter := loop.create_future()] = detail
        self._serve_waiters()
        if waiter.done():
            return waiter

        def expire() -> None:
            if not waiter.done():
                waiter.set_exception(TimeoutError(f"The channel stayed {obstacle} for {timeout:g} s."))

        def leave(_: object) -> None:
            waiters.pop(waiter, None)
            if timer is not None:
                timer.cancel()

        timer = None if timeout is None else loop.call_later(timeout, expire)
        waiter.add_done_callback(leave)
        return waiter

    def _serve_waiters(self) -> None:
        while True:
            has_taker = _anyone_in(self._takers)
            room = self._capacity or has_taker  # with no capacity, an item goes in only for a taker that is waiting
            if has_taker and (self._items or self._closed):
                _serve_first(self._takers, self._give)
            elif _anyone_in(self._putters) and (len(self._items) < room or self._closed):
                _serve_first(self._putters, self._accept)
            else:
                return

    def _accept(self, item: Payload) -> None:
        if self._closed:
            raise ChannelClosed("The channel is closed.")
        self._change()
        self._items.append(item)

    def _give(self, remove: bool) -> Payload:
        if not self._items:
            raise ChannelClosed("The channel is closed, and empty.")
        if not remove:
            return self._items[0]
        self._change()
        return self._items.popleft()


def _anyone_in(waiters: _Waiters) -> bool:
    """Drops those at the front that have just timed out or been cancelled."""
    while waiters and next(iter(waiters)).done():
        waiters.popitem(last=False)
    return bool(waiters)


def _serve_first(waiters: _Waiters, step: Callable[[Any], object]) -> None:
    waiter, detail = waiters.popitem(last=False)
    try:
        waiter.set_result(step(detail))
    except Exception as error:
        waiter.set_exception(error.with_traceback(None))  # its frames would keep the channel alive
