"""A driver whose coordinator is in the same process. Requests are method calls on its loop, and nothing is copied."""

import asyncio
import contextlib
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.client.base import Reply
from workers.coordinator import descriptors
from workers.coordinator.coordinator import Coordinator, Settings
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.driver.driver import Driver
from workers.driver.output import Output
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import Call, Fault
from workers.protocol.relaying import PickledError
from workers.serialize import pickling

# How calls get from the user's threads to the loop: many for one wake-up.

_FULL = 512
_LONGEST_ROUND = 0.01


class Inbox:
    def __init__(self, io: IoLoop, route: Callable[..., None]) -> None:
        self._io, self._route = io, route
        self.calls: deque[Call] = deque()
        self._waking = False
        self._standing_by: deque[threading.Lock] = deque()
        self._wake, self._woken = socket.socketpair()
        if sys.platform == "win32":  # there the pair is TCP, which holds small writes back
            self._wake.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._woken.setblocking(False)
        io.soon(io.loop.add_reader, self._woken, self.take)

    def put(self, call: Call) -> None:
        """From any thread. Raises OSError once it is closed."""
        try:
            self.calls.append(call)
            if not self._waking:
                self._waking = True
                self._wake.send(b"!")
            elif len(self.calls) == _FULL:
                self._make_way()
        except BaseException:  # a signal handler's, perhaps, before the loop was woken
            self._io.soon(self.take)
            raise

    def _make_way(self) -> None:
        """Let the loop go round once, or the workers would idle until the caller has submitted all.

        Left to itself it gets the GIL only every few milliseconds, and loses it again at each read and write.
        """
        done = threading.Lock()
        done.acquire()
        self._standing_by.append(done)
        if self._waking:
            done.acquire(timeout=_LONGEST_ROUND)

    def take(self) -> None:
        """On the loop: route all that has been put."""
        try:  # noqa: SIM105 - the hot path
            self._woken.recv(64)
        except BlockingIOError:
            pass
        self._waking = False
        if self.calls:
            self._route(*[self.calls.popleft() for _ in range(len(self.calls))])
        while self._standing_by:
            self._io.loop.call_soon(self._standing_by.popleft().release)

    def drain(self) -> Iterator[Call]:
        """From any thread, once the loop has stopped."""
        with contextlib.suppress(IndexError):
            while True:
                yield self.calls.popleft()

    def open_descriptors(self) -> list[int]:
        return [self._wake.fileno(), self._woken.fileno()]

    def close(self) -> None:
        self._wake.close()
        self._woken.close()


# The driver

_CLOSED = "This cluster is closed."
_SENT_BY_THE_CALLER = 256 << 10
"""Bytes. Ctrl-C waits while the caller writes them."""


class _Here(Peer):
    def __init__(self, driver: Driver, io: IoLoop) -> None:
        super().__init__()
        self.client, self._driver, self._io = driver, driver, io

    def tell(self, event: requests.Request) -> None:
        self._driver.hear(event)

    def ask(self, request: requests.Request) -> asyncio.Future[Any]:
        return self._io.blocking(self._driver.answer, request)


class LocalDriver(Driver):
    """The user's threads only pass messages, or take the shortcut: so a Ctrl-C leaves the loop's state whole."""

    def __init__(self, output: Output, settings: Settings, kind: type[Coordinator]) -> None:
        super().__init__(output)
        self.io = IoLoop()
        self._peer = _Here(self, self.io)
        self.coordinator = kind(self.io, self._peer, settings)
        self._shortcut = self.coordinator.shortcut
        self._inbox = Inbox(self.io, self.coordinator.services.route)
        self._unanswered: set[Reply] = set()
        self._has_stopped = False

    def key_of(self, call: Call) -> Call:
        return call

    def waiting_for(self, calls: Sequence[Call], *, needs_all: bool = False) -> None:
        if self._serving.key is not None:
            super().waiting_for(calls, needs_all=needs_all)
        elif len(calls) == 1:
            self._shortcut.collect(calls[0])

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        if reply is not None:
            if self.closed:
                raise WorkersError(self.closed)
            self._unanswered.add(reply)
        self.io.soon(self._begin, reply, request)
        if self._has_stopped:
            self._fail_leftovers()

    def abandon(self, reply: Reply) -> None:
        if not reply.done():
            self.io.soon(lambda: reply.token and reply.token.cancel())

    def _pass_on(self, call: Call) -> None:
        if not self._inbox.calls and len(call.spec.arguments) <= _SENT_BY_THE_CALLER and self._shortcut.send(call):
            return
        try:
            self._inbox.put(call)
        except OSError:
            if not self.closed:  # a signal handler's
                raise
        if self._has_stopped:
            self._fail_leftovers()

    def _begin(self, reply: Reply | None, request: requests.Request) -> None:
        def finish(work: asyncio.Future[Any]) -> None:
            error = WorkersError(self.closed or "The wait was given up.") if work.cancelled() else work.exception()
            if reply is not None:
                reply.token = None
                self._unanswered.discard(reply)
                if isinstance(error, PickledError):
                    error = pickling.loads(error.payload)
                reply.settle(None if error else work.result(), error)

        self._inbox.take()  # it keeps its place after the calls made before it
        work = self.coordinator.serve(self._peer, request)
        if reply is not None:
            reply.token = work
        finish(work) if work.done() else work.add_done_callback(finish)

    def _end_coordinator(self) -> None:
        self.send(ended := Reply(), requests.Shutdown())
        self.closed = _CLOSED
        ended.result()
        self.io.stop()
        self._has_stopped = True
        self._inbox.close()
        self._fail_leftovers()

    def _fail_leftovers(self) -> None:
        """Another thread may ask or submit at any moment of the closing."""
        for reply in list(self._unanswered):
            reply.settle(error=WorkersError(_CLOSED))
            self._unanswered.discard(reply)
        for call in self._inbox.drain():
            call.failed(WorkersError(_CLOSED), Fault.FINAL, -1)

    def _let_go_of_sockets(self) -> None:
        descriptors.disown([*self.coordinator.open_descriptors(), *self._inbox.open_descriptors()])
