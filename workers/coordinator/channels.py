"""A channel: its items, and those who wait to put or take one. It lives on the coordinator's loop."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

from workers.coordinator.values import CHANNEL, HeldValue
from workers.errors import ChannelClosed
from workers.protocol.bundles import bundle
from workers.protocol.parcel import Parcel, Payload

_Waiters = OrderedDict[asyncio.Future[Any], Any]


class Channel(HeldValue):
    """A queue of items, with waiters served in order. A waiter takes effect as its future is settled, or never."""

    before_change: Callable[[], None] | None = None
    """A callback for the next change only, so that a copy on disk does not outlive what it holds."""

    def __init__(
        self, client: object, capacity: int, closed: bool = False, items: Iterable[Payload] = (), key: int = 0
    ) -> None:
        super().__init__(client, lambda key, users: None, key)
        self._capacity, self._closed, self._items = capacity, closed, deque(items)
        self._putters: _Waiters = OrderedDict()
        """The waiting putters, each with its item."""
        self._takers: _Waiters = OrderedDict()
        """The waiting takers, each with whether it removes the item."""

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
        """Put back an item whose taker was interrupted as it arrived."""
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
    """Whether anyone still waits. Drops waiters at the front that have timed out or been cancelled."""
    while waiters and next(iter(waiters)).done():
        waiters.popitem(last=False)
    return bool(waiters)


def _serve_first(waiters: _Waiters, step: Callable[[Any], object]) -> None:
    waiter, detail = waiters.popitem(last=False)
    try:
        waiter.set_result(step(detail))
    except Exception as error:
        waiter.set_exception(error.with_traceback(None))  # its frames would keep the channel alive
