"""Accepting connections, and admitting as workers those that prove a cookie."""

import asyncio
import contextlib
import errno
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from managers import certificates
from workers.coordinator import descriptors
from workers.coordinator.loop import IoLoop
from workers.net import tls
from workers.net.addresses import Endpoint
from workers.net.link import Link
from workers.net.listening import Binding, Port, loopback_port
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import DriverSide, Refused, WorkerIdentity

HANDSHAKE_SECONDS = 10
MAX_HANDSHAKES = 128
_EVICTABLE_AFTER = 2.0
_NOTICE_INTERVAL = 10.0
_REVOKED_KEPT = 4096


class HowConnected(NamedTuple):
    """How a worker's connection came about."""

    kind: Literal["loopback", "forward", "reverse", "relay"]
    address: str = ""
    """The address that was dialled."""


class Arrival(NamedTuple):
    """A worker that has passed the handshake."""

    link: Link
    identity: WorkerIdentity
    session_secret: str


class Contact(NamedTuple):
    """What the coordinator keeps of a worker's handshake after its link has gone."""

    session_secret: str
    route: HowConnected
    executable: str


class Pass(NamedTuple):
    """A launch's cookie or a session's secret, and what to do with those who bring it."""

    cookie: str
    loopback: bool
    welcome: Callable[[Arrival], None]
    refused: Callable[[str], None]


class Admission:
    def __init__(self, io: IoLoop, binding: Binding, notify: Callable[[str], None]) -> None:
        self._io, self._notify = io, notify
        self._binding = binding
        self.credentials: tls.Credentials | None = None
        self._passes: dict[bytes, Pass] = {}
        self._revoked: deque[bytes] = deque(maxlen=_REVOKED_KEPT)
        self._ports: dict[bool, Port] = {}
        """The ports that launches are given, by whether each is the loopback."""
        self._listeners: list[socket.socket] = []
        self._accepting: list[asyncio.Task[None]] = []
        self._handshakes: dict[asyncio.Task[str | None], float] = {}
        self.routes: weakref.WeakKeyDictionary[Link, HowConnected] = weakref.WeakKeyDictionary()
        self._tls: asyncio.Future[tls.Server] | None = None
        self._lock = threading.Lock()
        self._noticed: dict[str, float] = {}

    def expect(self, given: Pass) -> None:
        self._passes[handshake.cookie_name(given.cookie)] = given

    def revoke(self, given: Pass) -> None:
        self._passes.pop(name := handshake.cookie_name(given.cookie), None)
        self._revoked.append(name)

    def contact_of(self, arrival: Arrival) -> Contact:
        return Contact(arrival.session_secret, self.routes[arrival.link], arrival.identity.executable)

    def address(self, *, loopback: bool, ports: range | None = None) -> str:
        """The address to dial. First use opens a port, of `ports` if given. From any thread. Blocks; raises OSError."""
        with self._lock:
            if loopback not in self._ports:
                binding = self._binding._replace(ports=ports or self._binding.ports)
                self._ports[loopback] = loopback_port(ports) if loopback else Port.of(*binding.open())
                self.serve(self._ports[loopback], secure=not loopback)
            return self._ports[loopback].address

    def serve(self, port: Port, *, secure: bool) -> None:
        """Accept connections on this port until the cluster closes. From any thread."""
        self._listeners.append(port.listener)
        self._io.soon(lambda: self._accepting.append(self._io.spawn(self._accept(port.listener, secure))))

    def prepare_tls(self) -> asyncio.Future[tls.Server]:
        """The TLS server. Its certificate is slow to make, so that is done once, on a helper thread."""
        self._tls = self._tls or self._io.blocking(lambda: tls.make_server(self.credentials or certificates.make()))
        return self._tls

    def take(self, sock: socket.socket, route: HowConnected) -> "asyncio.Task[str | None]":
        """Start the handshake on a connection. The task gives None if a worker joined, else what went wrong."""
        task = self._io.spawn(self._limited(sock, route))
        self._handshakes[task] = time.monotonic()
        task.add_done_callback(self._handshakes.pop)
        return task

    def is_busy(self) -> bool:
        """Whether anyone is in the middle of a handshake."""
        return bool(self._handshakes)

    def open_descriptors(self) -> list[int]:
        sockets = self._listeners + [link.socket for link in list(self.routes)]
        return [sock.fileno() for sock in sockets if sock.fileno() >= 0]

    async def close(self) -> None:
        if tasks := [*self._accepting, *self._handshakes]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for listener in self._listeners:
            listener.close()
        if self._tls is not None:  # a thread that is inside cryptography's Rust code at exit aborts the process
            await asyncio.wait([self._tls])

    async def _accept(self, listener: socket.socket, secure: bool) -> None:
        while True:
            while len(self._handshakes) >= MAX_HANDSHAKES:  # the oldest makes way, once it has had a fair chance
                oldest, since = next(iter(self._handshakes.items()))
                if time.monotonic() - since > _EVICTABLE_AFTER:
                    oldest.cancel()
                await asyncio.wait([oldest], timeout=0.05)
            try:
                sock, _ = await self._io.loop.sock_accept(listener)
                host, port = sock.getsockname()[:2]
                dialled = str(Endpoint(host.removeprefix("::ffff:"), port))
                self.take(sock, HowConnected("forward" if secure else "loopback", dialled))
            except OSError as error:
                if error.errno == errno.EMFILE and (shortage := descriptors.make_room(MAX_HANDSHAKES)):
                    self._notice(shortage)
                await asyncio.sleep(0.05)
            await asyncio.sleep(0)  # sock_accept does not yield while connections wait

    async def _limited(self, sock: socket.socket, route: HowConnected) -> str | None:
        if sys.platform == "win32" and len(self.open_descriptors()) - len(self._listeners) >= descriptors.WINDOWS_LINKS:
            sock.close()
            self._notice(descriptors.TOO_MANY_FOR_WINDOWS)
            return descriptors.TOO_MANY_FOR_WINDOWS
        link = await Link.over(sock)
        self.routes[link] = route
        greeting = asyncio.ensure_future(self._greet(link, secure=route.kind != "loopback"))
        try:
            for _ in range(HANDSHAKE_SECONDS):  # counted in ticks, so that a stall of this process costs one
                if (await asyncio.wait([greeting], timeout=1))[0]:
                    return greeting.result()
            return "connected, but silent"
        finally:
            if greeting.cancel():
                link.abort()

    async def _greet(self, link: Link, secure: bool) -> str | None:
        side, certificate = DriverSide(), b""
        try:
            side.read_preamble(await link.read(handshake.PREAMBLE.size))
            server = await asyncio.shield(self.prepare_tls()) if secure else None
            link.write(side.preamble())
            if server is not None:
                await link.start_tls(server.context, server_side=True)
                certificate = server.certificate
            hello = await link.read(handshake.message_length(await link.read(handshake.LENGTH.size)))
            name, identity, verdict = side.read_hello(hello, certificate, self._cookies(secure))
        except Refused as refusal:
            self._turn_away(link, refusal)
            return str(refusal)
        except (OSError, ProtocolError) as error:
            link.abort()
            return str(error)
        link.write(verdict)
        self._passes[name].welcome(Arrival(link, identity, side.session_secret))
        return None

    def _cookies(self, secure: bool) -> Callable[[bytes], str | None]:
        def cookie(name: bytes) -> str | None:
            given = self._passes.get(name)
            return given.cookie if given is not None and (secure or given.loopback) else None

        return cookie

    def _turn_away(self, link: Link, refusal: Refused) -> None:
        peer = "an unknown address"
        with contextlib.suppress(OSError, IndexError):
            peer = link.socket.getpeername()[0].removeprefix("::ffff:")
        link.write(refusal.reply)
        link.close()
        self._io.loop.call_later(1, link.abort)
        if (given := self._passes.get(refusal.cookie_name or b"")) is not None:
            given.refused(str(refusal))
        if refusal.unknown_name not in self._revoked:  # or it was merely on its way when it was given up
            self._notice(f"refused a worker from {peer}: {refusal}")

    def _notice(self, text: str) -> None:
        now = time.monotonic()
        self._noticed = {said: at for said, at in self._noticed.items() if now - at < _NOTICE_INTERVAL}
        if text not in self._noticed and len(self._noticed) < 10:
            self._noticed[text] = now
            self._notify(text)
