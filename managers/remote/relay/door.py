"""The port at which a later login reaches a relay.

Both ends prove over TLS that they hold one key, which the driver made for this relay and sent only through SSH.
"""

import asyncio
import contextlib
import os
import socket
from typing import TYPE_CHECKING

from managers.remote.relay import network
from managers.remote.relay.channel import DriverConnection

with contextlib.suppress(ImportError):  # A Python without it can still be a relay, though not be found again.
    import ssl

if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_STRANGERS = 64
_HANDSHAKE_TIME = 10
_RECORD_SIZE = 16 << 10


def tls_context(key: str, server: bool) -> "ssl.SSLContext":
    """A TLS context that trusts only `key`: a private key and its certificate, as PEM. Raises ImportError."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=key[key.index("-----BEGIN CERTIFICATE") :])
    # ssl loads keys only from files. These are pipes, so that the key touches no disk.
    with contextlib.ExitStack() as pipes:
        paths = []
        for _ in ("certificate", "key"):
            reading, writing = os.pipe()
            pipes.callback(os.close, reading)
            with open(writing, "w") as file:
                file.write(key)
            paths.append(f"/dev/fd/{reading}")
        context.load_cert_chain(paths[0], paths[1])
    return context


class TlsChannel(DriverConnection):
    def __init__(self, connection: "ssl.SSLSocket") -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        ports = connection.getsockname()[1], connection.getpeername()[1]
        super().__init__(connection.fileno(), connection.fileno(), ports)

    def _receive(self, into: memoryview) -> int:
        size = 0
        # Only whole records: the loop would not know of a rest that waits inside OpenSSL.
        while len(into) - size >= _RECORD_SIZE:
            try:
                more = self._connection.recv_into(into[size:])
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                if not size:
                    raise BlockingIOError from None
                break
            except OSError:
                break
            if not more:
                break
            size += more
        return size

    def _send(self, data: "bytes | bytearray") -> int:
        sent = 0
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            while sent < len(data):
                sent += self._connection.send(data[sent : sent + _RECORD_SIZE])
        return sent

    def _release(self) -> None:
        self._connection.close()


class RelayPort:
    """The port at which a later login reaches the relay.

    It is always open on loopback. It is open to the network only on request, for a login that lands on another machine.
    """

    def __init__(self, key: str, admit: "Callable[[DriverConnection], None]") -> None:
        self._loop = asyncio.get_event_loop()
        self._context, self._admit = tls_context(key, server=True), admit
        self._strangers: list[ssl.SSLSocket] = []
        self._inner = socket.socket()
        self._inner.bind(("127.0.0.1", 0))
        self._outer: socket.socket | None = None
        self.port: int = self._inner.getsockname()[1]
        self.hosts = network.addresses()
        # Lets the outer socket have this port too. Only after bind, which could else pick one of another relay.
        self._inner.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._listen(self._inner)

    def open_to_network(self, wanted: bool) -> None:
        if wanted and self._outer is None:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:  # The next request tries again.
                outer = on_failure.enter_context(network.socket_for(self.hosts))
                outer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                outer.bind(("", self.port))
                self._listen(outer)
                self._outer = outer
                on_failure.pop_all()
        elif not wanted and self._outer is not None:
            self._loop.remove_reader(self._outer.fileno())
            self._outer.close()
            self._outer = None

    def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if len(self._strangers) == _MOST_STRANGERS:
            self._turn_away(self._strangers[0])
        with contextlib.suppress(OSError), listener.accept()[0] as plain:
            plain.setblocking(False)
            stranger = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            self._strangers.append(stranger)
            # Our part of the handshake always fits the socket's buffer, so there is no waiting to write.
            self._loop.add_reader(stranger.fileno(), self._shake_hands, stranger)
            self._loop.call_later(_HANDSHAKE_TIME, self._turn_away, stranger)

    def _shake_hands(self, stranger: "ssl.SSLSocket") -> None:
        try:
            stranger.do_handshake()
            channel = TlsChannel(stranger)  # It takes the socket's place on the loop.
        except ssl.SSLWantReadError:
            return
        except OSError:
            self._turn_away(stranger)
        else:
            self._strangers.remove(stranger)
            self._admit(channel)

    def _turn_away(self, stranger: "ssl.SSLSocket") -> None:
        if stranger in self._strangers:
            self._strangers.remove(stranger)
            self._loop.remove_reader(stranger.fileno())
            stranger.close()
