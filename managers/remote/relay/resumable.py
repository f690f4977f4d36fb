"""A byte stream that outlives the connections that carry it. No I/O. Both ends of a login run this.

On each connection, an end first says how many bytes it has received so far. The other goes on from there.
"""

import struct
from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

_COUNT = struct.Struct("!Q")
GOODBYE = _COUNT.pack(2**64 - 1)
"""What the relay is sent in place of the count, for a driver that will never come back."""


class Garbled(Exception):
    """Something other than the peer wrote to the stream."""


class Resumable:
    def __init__(self) -> None:
        self.received = 0
        self.unacknowledged = 0
        """How many bytes are kept for sending again. Whoever writes must hold back when these are many."""
        self._kept: deque[bytes] = deque()
        self._kept_from = 0
        self._write: Callable[[bytes], None] | None = None
        self._peer_count = b""
        self.flowing = False
        """Whether there is a connection, and the peer's count has come over it."""

    def connect(self, write: "Callable[[bytes], None]") -> None:
        """Go on over another connection. Nothing more may be taken from the one before."""
        self._write, self._peer_count, self.flowing = write, b"", False
        write(_COUNT.pack(self.received))

    def disconnect(self) -> None:
        self._write, self.flowing = None, False

    def write(self, data: bytes) -> None:
        self._kept.append(data)
        self.unacknowledged += len(data)
        if self.flowing and self._write is not None:
            self._write(data)

    def take(self, data: bytes) -> bytes:
        """The stream's part of what came over the connection. Raises Garbled."""
        if not self.flowing:
            missing = _COUNT.size - len(self._peer_count)
            self._peer_count, data = self._peer_count + data[:missing], data[missing:]
            if len(self._peer_count) == _COUNT.size:
                self._send_again(*_COUNT.unpack(self._peer_count))
        self.received += len(data)
        return data

    def acknowledge(self, count: int) -> None:
        """Drop the first `count` bytes of the stream, which the peer has. Raises Garbled."""
        if count > self._kept_from + self.unacknowledged:
            raise Garbled(_COUNT.pack(count))
        # An acknowledgement that was itself sent again is older than the count that opened the connection.
        while self._kept_from < count:
            oldest = self._kept.popleft()
            size = min(len(oldest), count - self._kept_from)
            if size < len(oldest):
                self._kept.appendleft(oldest[size:])
            self._kept_from += size
            self.unacknowledged -= size

    def _send_again(self, count: int) -> None:
        if count < self._kept_from:
            raise Garbled(_COUNT.pack(count))
        self.acknowledge(count)
        self.flowing = True
        if self._kept and self._write is not None:
            self._write(b"".join(self._kept))
