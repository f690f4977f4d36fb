"""One stream socket on an event loop: exact reads for the handshake, then a callback; writes with flow control.

TLS and the writing of frames are here too.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from workers.protocol.frames import HEADER, ProtocolError
from workers.protocol.parcel import ReadBuffer

# TLS between a link and its transport.
# asyncio has such a layer too. It keeps a queue of its own in each direction, and finds the end of each read by an
# exception, which a quick call can feel.

_SEALED_AT_ONCE = 256 << 10
"""The most bytes to encrypt at once, so that each copy on the way to the socket finds them in the CPU's cache."""
_LONGEST_RECORD = 17 << 10


class Cipher:
    def __init__(self, context: ssl.SSLContext, put: Callable[[bytes], None], *, server_side: bool) -> None:
        self._incoming, self._outgoing, self._put = ssl.MemoryBIO(), ssl.MemoryBIO(), put
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)
        self.is_agreed = False

    @property
    def certificate(self) -> bytes:
        """The other side's certificate."""
        return self._tls.getpeercert(binary_form=True) or b""

    def write(self, data: bytes | memoryview) -> None:
        if len(data) > _SEALED_AT_ONCE:
            for at in range(0, len(data), _SEALED_AT_ONCE):
                self.write(memoryview(data)[at : at + _SEALED_AT_ONCE])
        elif data:
            self._tls.write(data)
            self._put(self._outgoing.read())

    def open(self, buffer: memoryview, size: int) -> tuple[int, bool]:
        """Decrypt the first `size` bytes of `buffer` in place. It must have room for one record more.

        Returns how many bytes that is, and whether the other side has closed. Raises ssl.SSLError.
        """
        incoming, opened = self._incoming, 0
        incoming.write(buffer[:size])
        try:
            if not self.is_agreed:
                self._shake_hands()
            while incoming.pending:
                if not (count := self._tls.read(_LONGEST_RECORD, buffer[opened:])):
                    return opened, True
                opened += count  # type: ignore[operator]
        except ssl.SSLWantReadError:
            pass
        return opened, False

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        finally:
            if self._outgoing.pending:
                self._put(self._outgoing.read())
        self.is_agreed = True


# Writing frames with flow control: large payloads go as fast as the peer reads, and urgent frames pass them.

_BYTES_PER_TURN = 2 << 20


def nothing() -> None:
    pass


class FrameWriter:
    _put: Callable[[bytes | memoryview], None]
    _is_closing: Callable[[], bool]

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[Iterator[bytes | memoryview]] = deque()
        self.congested = False
        self.on_relief: Callable[[], None] = nothing

    def write(self, data: bytes | memoryview) -> None:
        if self._backlog:
            self.send((data,))
        elif not self._is_closing():
            self._put(data)

    def send(self, pieces: Iterable[bytes | memoryview], *, urgent: bool = False) -> None:
        """Write pieces: a tuple at once, and any other iterable only as fast as the peer reads.

        An `urgent` tuple does not wait for those: it goes between two of their frames.
        """
        if self._is_closing():
            return
        if type(pieces) is tuple and (urgent or not self._backlog):
            for piece in pieces:
                self._put(piece)
            return
        self._backlog.append(iter(pieces))
        if len(self._backlog) == 1:
            self._work_off_backlog()

    def _relieve(self) -> None:
        self.congested = False
        self._loop.call_soon(self._work_off_backlog)
        self.on_relief()

    def _work_off_backlog(self) -> None:
        written = 0
        while self._backlog and not self.congested and not self._is_closing():
            if written > _BYTES_PER_TURN:  # let the other links have their turn
                self._loop.call_soon(self._work_off_backlog)
                return
            piece = next(self._backlog[0], None)
            if piece is None:
                self._backlog.popleft()
            else:
                self._put(piece)
                written += len(piece)
                if len(piece) == HEADER.size:  # its body follows at once, so that nothing urgent comes between
                    self._put(body := next(self._backlog[0]))
                    written += len(body)


# The link

HANDSHAKE_BYTES = 64 << 10
"""The most bytes that a peer may send before it is trusted. One that sends more is dropped."""
_WRITE_BUFFER = 1 << 20
_READ_UNDER_TLS = 256 << 10
_TLS_SECONDS = 60.0
_NOTHING = memoryview(b"")
MOST_IN_TRANSIT = 8 << 20
"""More bytes than a Unix socket of ours can hold: the kernel grants at most twice the buffer that is asked for."""
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}


class _Scratch(threading.local):
    """The read buffer that the links of one loop share, so that thousands of them need little memory."""

    def __init__(self) -> None:
        self.buffer = ReadBuffer(512 << 10)


_scratch = _Scratch()


class Link(FrameWriter, asyncio.BufferedProtocol):
    def __init__(self) -> None:
        super().__init__()
        self._transport: asyncio.Transport
        self.socket: socket.socket
        self._buffer = _scratch.buffer
        self._filling = _NOTHING
        """The memory of the read that is under way."""
        self._cipher: Cipher | None = None
        self._receiver: Callable[[memoryview], None] = self._hold
        self._held = bytearray()
        self._arrived = asyncio.Event()
        self._failure: Exception | None = None
        self.closed: asyncio.Future[Exception | None] = self._loop.create_future()
        self.certificate = b""

    @classmethod
    async def dial(cls, host: str, port: int) -> "Link":
        return (await asyncio.get_running_loop().create_connection(cls, host, port))[1]

    @classmethod
    async def over(cls, sock: socket.socket) -> "Link":
        return (await asyncio.get_running_loop().create_connection(cls, sock=sock))[1]

    async def start_tls(self, context: ssl.SSLContext, *, server_side: bool) -> None:
        if self._held:
            raise ProtocolError("it sent data that TLS does not cover")
        cipher = self._cipher = Cipher(context, self._put, server_side=server_side)
        self._put = cipher.write
        self.get_buffer(0)
        self.buffer_updated(0)  # a client speaks first
        async with asyncio.timeout(_TLS_SECONDS):
            await self._until(lambda: cipher.is_agreed)
        if not server_side:
            self.certificate = cipher.certificate

    async def read(self, size: int) -> bytes:
        await self._until(lambda: len(self._held) >= size)
        data = bytes(self._held[:size])
        del self._held[:size]
        return data

    def receive_with(self, receiver: Callable[[memoryview], None]) -> None:
        """From now on `receiver` gets all that arrives."""
        self._receiver = receiver
        if self._held:
            held, self._held = self._held, bytearray()
            receiver(memoryview(held))

    def idle_descriptor(self) -> int:
        """The socket's descriptor if the loop is only waiting to read from it, else -1."""
        raw = self._transport
        return self.socket.fileno() if raw.is_reading() and not raw.get_write_buffer_size() else -1

    def read_now(self) -> int:
        """Do what the loop does when the socket is readable. Its end, or an error, is left for the loop to find."""
        try:
            size = os.readv(self.socket.fileno(), [self.get_buffer(0)])
        except BlockingIOError:
            size = 0
        except OSError as error:
            size, self._failure = 0, error  # the kernel tells it only once, so the loop finds a plain end
        if size:
            self.buffer_updated(size)
        self._filling = _NOTHING
        return size

    def read_all_now(self) -> None:
        """Read all that the kernel holds, but do not keep pace with a peer that goes on writing."""
        left = MOST_IN_TRANSIT
        while left > 0 and not self._is_closing() and (size := self.read_now()):
            left -= size

    def set_reading(self, reading: bool) -> None:
        if not self._transport.is_closing():
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def close(self) -> None:
        """Closes after writing what the transport has taken."""
        self._transport.close()

    def abort(self) -> None:
        if not self.closed.done():
            self._transport.abort()

    def reset(self, failure: Exception) -> None:
        """Abort, and leave the kernel nothing to deliver later."""
        self._failure = failure
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.abort()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.closed.done():
                is_of_tls = isinstance(self._failure, ssl.SSLError)
                raise (
                    cast(Exception, self._failure)
                    if is_of_tls
                    else ConnectionResetError("the other side closed the connection")
                )
            self._arrived.clear()
            await self._arrived.wait()

    def _hold(self, data: memoryview) -> None:
        self._held += data
        self._arrived.set()
        if len(self._held) > HANDSHAKE_BYTES:
            self._held.clear()
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport = cast(asyncio.Transport, transport)
        self._put, self._is_closing = transport.write, transport.is_closing
        transport.set_write_buffer_limits(_WRITE_BUFFER)
        self.socket = transport.get_extra_info("socket")
        if self.socket.family in (socket.AF_INET, socket.AF_INET6):
            tune(self.socket)

    def get_buffer(self, sizehint: int) -> memoryview:
        self._filling = self._buffer.unused()
        return self._filling if self._cipher is None else self._filling[:_READ_UNDER_TLS]

    def buffer_updated(self, nbytes: int) -> None:
        filled, self._filling = self._filling, _NOTHING
        if (cipher := self._cipher) is None:
            self._receiver(filled[:nbytes])
            return
        was_agreed = cipher.is_agreed
        try:
            size, has_closed = cipher.open(filled, nbytes)
        except ssl.SSLError as error:
            self._failure = error
            self.abort()
            return
        if size:
            self._receiver(filled[:size])
        if not was_agreed:
            self._arrived.set()
        if has_closed:
            self.close()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self._relieve()

    def connection_lost(self, exc: Exception | None) -> None:
        self._backlog.clear()
        self._filling = _NOTHING
        self._receiver, self.on_relief = self._hold, nothing
        self._arrived.set()
        if not self.closed.done():
            self.closed.set_result(self._failure or exc)


def tune(sock: socket.socket) -> None:
    # The peer's kernel answers keepalives, so they tell a dead machine from a busy or suspended process.
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
