"""How calls get from the user's threads to the loop: many for one wake-up."""

import contextlib
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator

from workers.coordinator.loop import IoLoop
from workers.protocol.calls import Call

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
