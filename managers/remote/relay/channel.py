"""The far end of one connection to the driver: a login's standard input and output, or a socket to a bridge."""

import asyncio
import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING

from managers.remote.relay import network

if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_CHECK_PAUSE = 5.0
_CHECKS = 9
_SET_PIPE_SIZE, _PIPE_SIZE = 1031, 1 << 20
"""Linux's F_SETPIPE_SZ, which Python names only from 3.10, and the size to set.

With the usual 64 KiB, sshd and the relay take turns.
"""


# Not asyncio's pipe transport: where input and output are one socket, that takes input for a hang-up.
class DriverConnection:
    """A connection to the driver, on the event loop. What waits to be written is bounded by the sender's mux."""

    def __init__(self, reads_from: int, writes_to: int, ports: "tuple[int, int] | None") -> None:
        self.on_data: Callable[[bytes], None] = lambda data: None
        self.on_end: Callable[[], object] = lambda: None
        self.closed = False
        self._loop = asyncio.get_event_loop()
        self._reads_from, self._writes_to, self._ports = reads_from, writes_to, ports
        self._scratch = memoryview(bytearray(256 << 10))
        self._backlog = bytearray()
        self._heard = True
        self._loop.add_reader(reads_from, self._read)

    def write(self, data: bytes) -> None:
        if self._backlog:
            self._backlog += data
        elif not self.closed:
            written = self._write_some(data)
            if written < len(data):
                self._backlog += memoryview(data)[written:]
                self._loop.add_writer(self._writes_to, self._flush)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._backlog = bytearray()
            self._loop.remove_reader(self._reads_from)
            self._loop.remove_writer(self._writes_to)
            self._release()

    def is_cut_off(self) -> bool:
        """Whether the connection is closed, or silent since the last look while the other machine does not answer."""
        heard, self._heard = self._heard, False
        return not heard and (self.closed or (self._ports is not None and network.is_unanswered(*self._ports)))

    def _receive(self, into: memoryview) -> int:
        """Like `recv_into` of a socket that does not block."""
        return os.readv(self._reads_from, [into])

    def _send(self, data: "bytes | bytearray") -> int:
        return os.write(self._writes_to, data)

    def _release(self) -> None:
        with open(os.devnull, "r+b") as null:
            for descriptor in (0, 1, 2):
                os.dup2(null.fileno(), descriptor)

    def _read(self) -> None:
        try:
            size = self._receive(self._scratch)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if size:
            self._heard = True
            self.on_data(bytes(self._scratch[:size]))
        else:
            self._end()

    def _flush(self) -> None:
        del self._backlog[: self._write_some(self._backlog)]
        if not self._backlog:
            self._loop.remove_writer(self._writes_to)

    def _write_some(self, data: "bytes | bytearray") -> int:
        try:
            return self._send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self._loop.call_soon(self._end)
            return len(data)

    def _end(self) -> None:
        if not self.closed:
            self.close()
            self.on_end()


def greet(**greeting: object) -> DriverConnection:
    """Tell the driver how things stand, in one line, and return the login's own input and output."""
    os.set_blocking(1, False)
    if sys.platform == "linux":
        import fcntl

        for descriptor in (0, 1):
            with contextlib.suppress(OSError):  # It is a socket, or this user's pipes have had their share.
                fcntl.fcntl(descriptor, _SET_PIPE_SIZE, _PIPE_SIZE)
    channel = DriverConnection(0, 1, network.login_ports())
    channel.write(json.dumps(greeting).encode() + b"\n")
    return channel


class Deadline:
    """Ends this process once the driver has been cut off for `limit` seconds on end."""

    def __init__(self, is_cut_off: "Callable[[], bool]", limit: float) -> None:
        self._is_cut_off, self._limit = is_cut_off, limit
        self._pause = min(limit / _CHECKS, _LONGEST_CHECK_PAUSE)
        self._timer = asyncio.get_event_loop().call_later(self._pause, self._check, 0)

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self, seconds: float) -> None:
        seconds = seconds + self._pause if self._is_cut_off() else 0
        if seconds >= self._limit:
            os._exit(1)
        self._timer = asyncio.get_event_loop().call_later(self._pause, self._check, seconds)
