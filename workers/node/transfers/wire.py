"""Both ends of a transfer's link, on blocking sockets. `workers.protocol.transfers` says what they send."""

import socket
import ssl
import time
from collections.abc import Callable

from workers.net import tls
from workers.net.blocking import Stream
from workers.node.transfers.content import Content
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import DriverSide, Refused
from workers.protocol.parcel import ReadBuffer
from workers.protocol.transfers import RECORD, STALL_SECONDS, START, pieces

FAILURES = (OSError, ProtocolError, Refused)
_RECORD_BYTES = 4 << 20
"""A sender needs the GIL once for each, and user code may be keeping that busy."""
_PASSED_ON_AT = 256 << 10
_SLOWEST_READER = 120.0
_STILL_HERE = STALL_SECONDS / 10
_MOST_EMPTY_RECORDS = 15
"""In a row. That is longer than a stall, so the holder has first had time to replace a silent source."""


def greet(sock: socket.socket, ticket: str) -> Stream:
    """The reader's side of the handshake."""
    sock.settimeout(STALL_SECONDS)
    (link := Stream(sock)).greet(ticket, secure=True)
    sock.settimeout(STALL_SECONDS)
    return link


def admit(
    sock: socket.socket, server: tls.Server, tickets: Callable[[bytes], str | None]
) -> tuple[ssl.SSLSocket, bytes]:
    """The holder's side. Also gives the name of the ticket that the reader has proved."""
    side, deadline = DriverSide(), time.monotonic() + STALL_SECONDS
    side.read_preamble(_read(sock, handshake.PREAMBLE.size, deadline))
    sock.sendall(side.preamble())
    link = server.context.wrap_socket(sock, server_side=True)
    try:
        hello = _read(link, handshake.message_length(_read(link, handshake.LENGTH.size, deadline)), deadline)
        name, _, verdict = side.read_hello(hello, server.certificate, tickets)
        link.sendall(verdict)
    except BaseException as error:
        with link:
            if isinstance(error, Refused):
                link.sendall(error.reply)
        raise
    return link, name


def send(link: socket.socket, content: Content) -> None:
    (position,) = START.unpack(_read(link, START.size, time.monotonic() + _SLOWEST_READER))
    link.settimeout(_SLOWEST_READER)
    while position < content.size and not content.is_abandoned:
        content.wait_beyond(position, _STILL_HERE)
        end = max(position, min(content.filled, position + _RECORD_BYTES))
        link.sendall(RECORD.pack(end - position))
        for piece in pieces(content.parts, position, end):
            link.sendall(piece)
        position = end


def receive(link: Stream, content: Content) -> None:
    """The rest of it, unless the holder waits too long for that itself: it may be cut off from the coordinator."""
    link.sendall(START.pack(content.filled))
    buffer, empty_records = ReadBuffer(_PASSED_ON_AT).unused(), 0
    while not content.is_whole and empty_records < _MOST_EMPTY_RECORDS:
        (left,) = RECORD.unpack(link.fill(buffer[: RECORD.size]))
        empty_records = 0 if left else empty_records + 1
        if left > content.size - content.filled:
            raise ProtocolError("it sends more than the value has")
        while left:
            content.append(piece := link.fill(buffer[:left]))
            left -= len(piece)


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    """A stranger must not hold its place by sending byte after byte."""
    data = b""
    while len(data) < size:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the other side closed the connection")
        data += more
    return data
