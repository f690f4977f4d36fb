"""A lone caller does the loop's work itself: it writes its call, and reads its own reply.

That saves two thread switches, which are half of a round trip. The caller borrows the loop's turn while the loop
sleeps, so the same code runs on the same state, one thread at a time. If anything else is going on, it does not try.
"""

import _signal  # type: ignore[import-not-found]
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from workers.client.base import Task

if TYPE_CHECKING:
    from workers.client.local import Hub

_QUICK = 0.0005
"""A reply is waited for only if the function has lately taken less than this."""
_SPIN = 0.0004
"""For this long the caller polls, giving way to any other process: waking an idle processor costs more than a call."""
_WAIT_MS = 2
"""The longest that the loop is kept waiting."""


class Shortcut:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self._io = hub.io
        self._dispatcher = hub.dispatcher
        self._main = threading.main_thread().ident
        self._interrupted = False

    def send(self, task: Task) -> bool:
        """False if the task must go through the loop's thread."""
        dispatcher = self._dispatcher
        alone = 0 < len(dispatcher.idle) == len(dispatcher.seats)
        return alone and sys.platform == "linux" and self._borrowing(self._send, task)

    def collect(self, task: Task) -> None:
        """Wait a moment for the task's reply, and deal with it if it comes."""
        seat, dispatcher = task.seat, self._dispatcher
        quick = seat is not None and seat.pace < _QUICK and seat.last_function == task.function
        if quick and len(dispatcher.idle) == len(dispatcher.seats) - 1:
            self._borrowing(self._collect, task)

    def _send(self, task: Task) -> bool:
        self._dispatcher.submit(task)
        return True

    def _collect(self, task: Task) -> bool:
        if sys.platform != "linux" or task.seat is None or len(task.seat.flights) != 1:
            return False
        worker = self._hub.workers[task.seat.id]
        link = (worker.direct.ticket == task.ticket and worker.direct.link) or worker.link
        if (descriptor := link.idle_descriptor()) < 0:
            return False
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        if (other := worker.link.idle_descriptor()) >= 0:  # the reply to a call that prints comes this way
            readable.register(other, select.POLLIN)
        ready = None
        try:
            self._io.epoll.modify(descriptor, 0)  # or the reply would wake the loop as well
            sleep_at = time.monotonic() + _SPIN
            while not (ready := readable.poll(0)) and time.monotonic() < sleep_at:
                os.sched_yield()
            if ready := ready or readable.poll(_WAIT_MS):
                link.read_now()
        except BaseException as error:  # from a signal handler other than SIGINT's
            if ready:  # part of the data may be lost
                worker.drop(f"the driver was interrupted by {error!r} while it read from the link")
            raise
        finally:
            if link.idle_descriptor() >= 0:  # otherwise the loop has just told epoll what it now waits for
                self._io.epoll.modify(descriptor, select.EPOLLIN)
        return True

    def _borrowing(self, work: Callable[[Task], bool], task: Task) -> bool:
        io = self._io
        # Ctrl-C in the middle would leave the loop's state torn, so it waits until the end.
        deferring = threading.get_ident() == self._main
        if io.turn._is_owned() or (deferring and _signal.getsignal(_signal.SIGINT) is None):
            return False
        handler = _signal.signal(_signal.SIGINT, self._defer_interrupt) if deferring else None
        try:
            if not io.turn.acquire(timeout=_QUICK) or self._hub.closed:
                return False
            io.loop.has_news = False
            return work(task)
        finally:
            if io.turn._is_owned():
                if io.loop.has_news:
                    io.wake()
                io.turn.release()
            if deferring:
                _signal.signal(_signal.SIGINT, handler)
                if self._interrupted:
                    self._interrupted = False
                    _signal.raise_signal(_signal.SIGINT)

    def _defer_interrupt(self, *_: object) -> None:
        self._interrupted = True
