"""Both ends of a transfer's link, on blocking sockets. `workers.protocol.transfers` says what they send."""

import socket
import ssl
import sys
import time
from collections.abc import Callable

from workers.net import tls
from workers.node.transfers.content import Content
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import DriverSide, Refused, WorkerIdentity, WorkerSide
from workers.protocol.parcel import read_buffer
from workers.protocol.transfers import RECORD, STALL_SECONDS, START, pieces

FAILURES = (OSError, ProtocolError, Refused)
_RECORD_BYTES = 4 << 20
"""A sender needs the GIL once for each, and user code may be keeping that busy."""
_PASSED_ON_AT = 256 << 10
_SLOWEST_READER = 120.0
_STILL_HERE = STALL_SECONDS / 10


def without_delay(sock: socket.socket) -> None:
    if sock.family in (socket.AF_INET, socket.AF_INET6):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def greet(sock: socket.socket, ticket: str) -> ssl.SSLSocket:
    """The reader's side of the handshake."""
    side = WorkerSide(ticket, WorkerIdentity(socket.gethostname(), sys.executable, None, None, 1))
    deadline = time.monotonic() + STALL_SECONDS
    sock.sendall(side.preamble())
    side.read_preamble(_read(sock, handshake.PREAMBLE.size, deadline))
    link = tls.client_context().wrap_socket(sock)
    try:
        certificate = link.getpeercert(binary_form=True) or b""
        link.sendall(side.hello(certificate))
        side.read_verdict(_read_message(link, deadline), certificate)
    except BaseException:
        link.close()
        raise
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
        name, _, verdict = side.read_hello(_read_message(link, deadline), server.certificate, tickets)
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


def receive(link: socket.socket, content: Content) -> None:
    """The rest of it."""
    link.sendall(START.pack(content.filled))
    buffer = read_buffer(_PASSED_ON_AT)
    while not content.is_whole:
        (left,) = RECORD.unpack(_read(link, RECORD.size, time.monotonic() + STALL_SECONDS))
        if left > content.size - content.filled:
            raise ProtocolError("it sends more than the value has")
        link.settimeout(STALL_SECONDS)
        while left:
            size, held = min(left, len(buffer)), 0
            while held < size:
                held += _read_some(link, buffer[held:size])
            content.append(buffer[:size])
            left -= size


def _read_message(link: socket.socket, deadline: float) -> bytes:
    return _read(link, handshake.message_length(_read(link, handshake.LENGTH.size, deadline)), deadline)


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    data, held = memoryview(bytearray(size)), 0
    while held < size:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        held += _read_some(sock, data[held:])
    return bytes(data)


def _read_some(sock: socket.socket, into: memoryview) -> int:
    if not (size := sock.recv_into(into)):
        raise ConnectionResetError("the other side closed the connection")
    return size
