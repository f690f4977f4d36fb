"""A driver whose coordinator is in the same process. Requests are method calls on its loop, and nothing is copied."""

import asyncio
import contextlib
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from workers.client.base import Reply
from workers.coordinator import descriptors
from workers.coordinator.coordinator import Coordinator, Settings
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.cpython import is_held_by_this_thread
from workers.driver.driver import Driver
from workers.driver.output import Output
from workers.errors import WorkersError
from workers.net.spinning import Spinner
from workers.protocol import requests
from workers.protocol.calls import Call, Fault
from workers.protocol.relaying import PickledError
from workers.serialize import pickling
from workers.signal_handlers import undisturbed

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


# A lone caller does the loop's work itself: it writes its call, and reads its own reply.
# That saves two thread switches, which are half of a round trip. The caller borrows the loop's turn while the loop
# sleeps, so the same code runs on the same state, one thread at a time. If anything else is going on, it does not try.
# Signal handlers wait meanwhile: one that raised would leave the loop's state torn.

_QUICK = 0.0005
"""A reply is waited for only if the function has lately taken less than this."""
_CALLS_PER_TURN, _END_OF_A_RUN = 64, 0.01
"""A run of calls of one function ends with a pause of this many seconds."""
_WAIT_MS = 2
"""The longest that the loop is kept waiting."""


class Shortcut:
    def __init__(self, io: IoLoop, core: ClusterCore, links: Mapping[int, WorkerLink]) -> None:
        self._io, self._core, self._placement, self._links = io, core, core.placement, links
        self._spinner = Spinner()
        self._run_length = 0

    def send(self, call: Call) -> bool:
        """False if the call must go through the loop's thread."""
        placement = self._placement
        alone = 0 < len(placement.idle) == len(placement.workers)
        return alone and sys.platform == "linux" and undisturbed(self._borrowing, self._send, call)

    def collect(self, call: Call) -> None:
        """Wait a moment for the call's reply, and deal with it if it comes."""
        queue, placement = call.sent_to, self._placement
        quick = queue is not None and queue.pace < _QUICK and queue.last_function == call.spec.function
        if quick and len(placement.idle) == len(placement.workers) - 1:
            undisturbed(self._borrowing, self._collect, call)

    def _send(self, call: Call) -> bool:
        if type(call.spec.target) is not int and self._placement.idle:
            self._favour_the_last_worker(call)
        self._placement.submit(call)
        return True

    def _favour_the_last_worker(self, call: Call) -> None:
        """In a long run of quick calls, one at a time, it is still awake. But first the run visits every worker."""
        idle = self._placement.idle
        last = idle[next(reversed(idle))]
        follows = last.last_function == call.spec.function and time.monotonic() - last.idle_since < _END_OF_A_RUN
        self._run_length = self._run_length + 1 if follows else 0
        if self._run_length >= len(idle) and self._run_length % _CALLS_PER_TURN and last.pace < _QUICK:
            idle.move_to_end(last.id, last=False)

    def _collect(self, call: Call) -> bool:
        if sys.platform != "linux" or call.sent_to is None or len(call.sent_to.sent) != 1:
            return False
        worker = self._links[call.sent_to.id]
        link = (worker.direct.ticket == call.ticket and worker.direct.link) or worker.link
        if (descriptor := link.idle_descriptor()) < 0:
            return False
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        if (other := worker.link.idle_descriptor()) >= 0:  # the reply to a call that prints comes this way
            readable.register(other, select.POLLIN)
        ready = None
        try:
            self._io.epoll.modify(descriptor, 0)  # or the reply would wake the loop as well
            if ready := self._spinner.spin(readable.poll) or readable.poll(_WAIT_MS):
                link.read_now()
        except BaseException as error:  # another thread has raised it in this one
            if ready:  # part of the data may be lost
                worker.drop(f"the driver was interrupted by {error!r} while it read from the link")
            raise
        finally:
            if link.idle_descriptor() >= 0:  # otherwise the loop has just told epoll what it now waits for
                self._io.epoll.modify(descriptor, select.EPOLLIN)
        return True

    def _borrowing(self, work: Callable[[Call], bool], call: Call) -> bool:
        io = self._io
        if is_held_by_this_thread(io.turn):
            return False
        try:
            if not io.turn.acquire(timeout=_QUICK) or self._core.closed:
                return False
            io.loop.has_news = False
            return work(call)
        finally:
            if is_held_by_this_thread(io.turn):
                if io.loop.has_news:
                    io.wake()
                io.turn.release()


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
        self._shortcut = Shortcut(self.io, self.coordinator.core, self.coordinator.links)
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
