"""Carries messages and many sockets over one byte stream. Both ends of a login run this, each on its event loop."""

import asyncio
import json
import struct
from typing import TYPE_CHECKING, cast

from managers.remote.relay.resumable import Garbled, Resumable

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Message = dict[str, Any]

if TYPE_CHECKING or hasattr(asyncio, "BufferedProtocol"):  # noqa: SIM108 - mypy needs a plain alias
    _Protocol = asyncio.BufferedProtocol
else:
    _Protocol = asyncio.Protocol

# Kind, stream, size. DATA and MESSAGE are followed by that many bytes; for CREDIT the size is the amount.
# A BEAT acknowledges: its two numbers are the halves of the count of bytes that have been received.
_HEADER = struct.Struct("!BII")
_DATA, _CREDIT, _CLOSE, _MESSAGE, _BEAT = range(5)

WINDOW = 2 << 20
"""How far a stream may run ahead of its reader. A reader that stalls holds up no other stream."""
_MOST_UNACKNOWLEDGED = 4 << 20
"""The unacknowledged bytes above which no more is read from sockets and commands.

They are on their way, or kept for a connection that is down.
"""
_ACKNOWLEDGE_EVERY = 512 << 10


def beat_interval(silence: float) -> float:
    return min(1.0, silence / 9)


class Mux:
    def __init__(
        self, on_message: "Callable[[Message], None]", on_congestion: "Callable[[bool], None]" = lambda congested: None
    ) -> None:
        self.line = Resumable()
        self.streams: dict[int, MuxSocket] = {}
        self.scratch = memoryview(bytearray(256 << 10))
        self.congested = False
        self.held_back: set[MuxSocket] = set()
        self._on_message, self._on_congestion = on_message, on_congestion
        self._heard = True
        self._acknowledged = 0
        self._torn_header = b""
        self._kind = self._stream = self._missing = 0
        self._message = bytearray()

    def send(self, message: "Message") -> None:
        body = json.dumps(message).encode()
        self.frame(_MESSAGE, 0, len(body), body)

    def frame(self, kind: int, stream: int, size: int = 0, body: "bytes | memoryview" = b"") -> None:
        self.line.write(_HEADER.pack(kind, stream, size) + body)
        if self.line.unacknowledged > _MOST_UNACKNOWLEDGED and not self.congested:
            self._set_congested(True)

    def beat(self) -> bool:
        """Send a heartbeat, and say whether anything has arrived since the last one."""
        if self.line.flowing:
            self._acknowledge()
        heard, self._heard = self._heard, False
        return heard

    def feed(self, data: bytes) -> None:
        """Take bytes from the peer. A stream's data is passed on as it comes, without waiting for the whole frame.

        Raises Garbled.
        """
        self._heard = True
        view = memoryview(self._torn_header + self.line.take(data))
        self._torn_header = b""
        while view:
            if self._missing:
                piece, view = view[: self._missing], view[self._missing :]
                self._missing -= len(piece)
                self._take_body(piece)
            elif len(view) >= _HEADER.size:
                self._take_header(view)
                view = view[_HEADER.size :]
            else:
                self._torn_header = bytes(view)
                break
        if self.line.received - self._acknowledged >= _ACKNOWLEDGE_EVERY:
            self._acknowledge()
        if self.congested and self.line.unacknowledged <= _MOST_UNACKNOWLEDGED - _ACKNOWLEDGE_EVERY:
            self._set_congested(False)

    def close(self) -> None:
        for stream in list(self.streams.values()):
            stream.finish()

    def _acknowledge(self) -> None:
        self._acknowledged = self.line.received
        self.frame(_BEAT, *divmod(self._acknowledged, 1 << 32))

    def _set_congested(self, congested: bool) -> None:
        self.congested = congested
        self._on_congestion(congested)
        while self.held_back and not congested:
            self.held_back.pop().throttle()

    def _take_header(self, view: memoryview) -> None:
        self._kind, self._stream, size = _HEADER.unpack_from(view)
        if self._kind in (_DATA, _MESSAGE):
            self._missing = size
        elif self._kind == _BEAT:
            self.line.acknowledge(self._stream << 32 | size)
        elif self._kind > _BEAT:
            raise Garbled(bytes(view[:200]))
        elif self._stream in self.streams:
            if self._kind == _CREDIT:
                self.streams[self._stream].grant(size)
            elif self._kind == _CLOSE:
                self.streams[self._stream].finish()

    def _take_body(self, piece: memoryview) -> None:
        if self._kind == _DATA:
            if self._stream in self.streams:
                self.streams[self._stream].deliver(piece)
            return
        self._message += piece
        if not self._missing:
            body, self._message = self._message, bytearray()
            self._on_message(json.loads(body.decode()))


class MuxSocket(_Protocol):
    """One socket's end of the mux. The end of its input closes it both ways."""

    def __init__(self, mux: Mux, number: int) -> None:
        self._mux = mux
        self._number = number
        self._transport: asyncio.Transport | None = None
        self._early: list[memoryview] = []
        self._credit = WINDOW
        self._owed = 0
        self._reading = self._writing = True
        mux.streams[number] = self

    def deliver(self, data: memoryview) -> None:
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)
            self._owed += len(data)
            self._repay()

    def grant(self, amount: int) -> None:
        self._credit += amount
        self.throttle()

    def finish(self) -> None:
        """Close the socket once all that was delivered is written. It is called when the other end has closed."""
        del self._mux.streams[self._number]
        if self._transport is not None:
            self._transport.close()

    def throttle(self) -> None:
        """Read the socket only while both the other end and the login can take more."""
        if self._mux.congested:
            self._mux.held_back.add(self)
        wanted = self._credit > 0 and not self._mux.congested
        if wanted != self._reading and self._transport is not None and not self._transport.is_closing():
            self._reading = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        while self._early:
            self.deliver(self._early.pop(0))
        if self._number not in self._mux.streams:
            transport.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._mux.scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._mux.scratch[:nbytes])

    def data_received(self, data: "bytes | memoryview") -> None:
        self._mux.frame(_DATA, self._number, len(data), data)
        self._credit -= len(data)
        self.throttle()

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        self._repay()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: "Exception | None") -> None:
        if self._mux.streams.pop(self._number, None):
            self._mux.frame(_CLOSE, self._number)

    def _repay(self) -> None:
        if self._writing and self._owed >= WINDOW // 4:
            self._mux.frame(_CREDIT, self._number, self._owed)
            self._owed = 0
