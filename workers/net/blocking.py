"""The handshake on a blocking socket, for a client that has no event loop."""

import contextlib
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from workers.net import tls
from workers.net.link import tune
from workers.protocol import handshake
from workers.protocol.handshake import WorkerIdentity, WorkerSide

T = TypeVar("T")
_READ_SIZE = 256 << 10


class BlockingStream:
    """A blocking socket, with or without TLS. Unlike an `SSLSocket`, it lets one thread read while another writes."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing, self._lock = ssl.MemoryBIO(), ssl.MemoryBIO(), threading.Lock()

    @property
    def is_secure(self) -> bool:
        return self._tls is not None

    def greet(self, cookie: str, *, secure: bool) -> None:
        """Do the handshake, in the worker's role. Raises OSError, ProtocolError or Refused."""
        side, certificate = WorkerSide(cookie, WorkerIdentity(socket.gethostname(), sys.executable, None, None, 1)), b""
        tune(self.socket)
        self.sendall(side.preamble())
        side.read_preamble(self._read(handshake.PREAMBLE.size))
        if secure:
            self._tls = secured = tls.client_context().wrap_bio(self._incoming, self._outgoing)
            self._until_done(secured.do_handshake, flush=True)
            certificate = secured.getpeercert(binary_form=True) or b""
        self.sendall(side.hello(certificate))
        side.read_verdict(self._read(handshake.message_length(self._read(handshake.LENGTH.size))), certificate)
        self.socket.settimeout(None)

    def sendall(self, data: bytes | memoryview, /) -> None:
        if self._tls is not None:
            with self._lock:
                self._tls.write(data)
                data = self._outgoing.read()
        self.socket.sendall(data)

    def recv_into(self, buffer: memoryview, /) -> int:
        if (secured := self._tls) is None:
            return self.socket.recv_into(buffer)
        data = self._until_done(lambda: secured.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _until_done(self, step: Callable[[], T], *, flush: bool = False) -> T:
        while True:
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                return step()
            if flush:
                self.socket.sendall(self._outgoing.read())
            data = self.socket.recv(_READ_SIZE)
            with self._lock:
                self._incoming.write(data) if data else self._incoming.write_eof()

    def _read(self, size: int) -> bytes:
        return bytes(self.fill(memoryview(bytearray(size))))

    def fill(self, whole: memoryview) -> memoryview:
        rest = whole
        while rest:
            if not (count := self.recv_into(rest)):
                raise ConnectionResetError("the other side closed the connection")
            rest = rest[count:]
        return whole
