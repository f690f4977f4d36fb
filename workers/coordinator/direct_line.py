"""A local runner's direct line: a socket that goes past the supervisor, for calls that need no watching.

It saves two process switches in a round trip, and most copies of an array. It is only ever a quicker way: a runner
without one gets the same calls through its supervisor.
"""

import contextlib
import os
import socket
from collections.abc import Callable

from workers.coordinator import descriptors
from workers.coordinator.loop import IoLoop
from workers.net import unix
from workers.net.link import Link


class DirectLine:
    """Serves one runner."""

    def __init__(self, io: IoLoop, receiver: Callable[[memoryview], None], broken: Callable[[str], None]) -> None:
        self._io, self._receiver, self._broken = io, receiver, broken
        self._listener: socket.socket | None = None
        self._connection: socket.socket | None = None
        self.link: Link | None = None
        self.ticket = 0
        """Of the last call that was sent on it."""

    def offer(self) -> tuple[bytes, int] | None:
        """What the runner needs to dial."""
        with contextlib.suppress(OSError):
            self._listener = unix.listen()
            if descriptors.can_spare(self._listener.fileno()):
                return self._listener.getsockname(), os.getpid()
        self.close()
        return None

    def accept(self, pid: int) -> None:
        """The runner has had the offer, and has this process id."""
        listener, self._listener = self._listener, None
        if listener is not None:
            with listener:
                self._connection = unix.accept(listener, pid)
            if self._connection is not None:
                self._io.spawn(self._attach(self._connection))

    async def _attach(self, connection: socket.socket) -> None:
        self.link = await Link.over(connection)
        self.link.receive_with(self._receiver)
        self.link.closed.add_done_callback(lambda closed: self._ended(closed.result()))
        if self._connection is None:
            self.close()

    def _ended(self, failure: Exception | None) -> None:
        self.close()
        if failure is not None and not isinstance(failure, ConnectionError):  # a death is the supervisor's to report
            self._broken(f"the driver could not use its link: {failure!r}")

    def catch_up(self) -> None:
        """Hear all that the runner has written so far."""
        if self.link is not None:
            self.link.read_all_now()

    def open_descriptors(self) -> list[int]:
        return [sock.fileno() for sock in (self._listener, self._connection) if sock and sock.fileno() >= 0]

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self.link is not None:
            self.link.abort()
        self._listener = self._connection = self.link = None
