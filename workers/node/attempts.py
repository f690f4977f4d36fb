"""Attempts at a link to the driver, dialled or accepted. The first that passes the handshake wins."""

import asyncio
import socket
from collections.abc import Coroutine
from typing import Any, NamedTuple

from workers.net import tls
from workers.net.addresses import LOCAL, Endpoint
from workers.net.link import Link
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, WorkerIdentity, WorkerSide

_HANDSHAKE_SECONDS = 30.0
_MAX_STRANGERS = 32


class Joined(NamedTuple):
    link: Link
    secret: str
    """Of the session, if this link began one."""
    way: Endpoint | socket.socket
    """What was dialled, or the listener on which the driver came."""


async def connect(endpoint: Endpoint) -> Link:
    return await Link.dial("127.0.0.1" if endpoint.host == LOCAL else endpoint.host, endpoint.port)


class Attempts:
    def __init__(self, cookie: str, identity: WorkerIdentity) -> None:
        self._cookie, self._identity = cookie, identity
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.joined: asyncio.Future[Joined] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def until(self, other: asyncio.Future[Any], timeout: float | None = None) -> None:
        """Wait for a link, or for `other`."""
        await asyncio.wait([self.joined, other], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def accept(self, listener: socket.socket) -> None:
        strangers: set[asyncio.Task[None]] = set()
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:  # it was reset while it waited
                continue
            if len(strangers) >= _MAX_STRANGERS:
                sock.close()
            else:
                strangers.add(task := self.start(self._answer(sock, listener)))
                task.add_done_callback(strangers.discard)

    async def greet(self, link: Link, way: Endpoint | socket.socket) -> None:
        """Raises OSError, ProtocolError or Refused."""
        side = WorkerSide(self._cookie, self._identity)
        try:
            link.write(side.preamble())
            side.read_preamble(await link.read(handshake.PREAMBLE.size))
            if not (isinstance(way, Endpoint) and way.host == LOCAL):
                await link.start_tls(tls.client_context(), server_side=False)
            async with self._turn, asyncio.timeout(_HANDSHAKE_SECONDS):  # several paths may work; one must join
                if self.joined.done():
                    raise asyncio.CancelledError
                link.write(side.hello(link.certificate))
                length = handshake.message_length(await link.read(handshake.LENGTH.size))
                side.read_verdict(await link.read(length), link.certificate)
                self.joined.set_result(Joined(link, side.session_secret, way))
        except BaseException:
            link.abort()
            raise

    async def _answer(self, sock: socket.socket, listener: socket.socket) -> None:
        # A refusal is not believed here: anyone can dial this port, and must not be able to end the worker.
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self.greet(await Link.over(sock), listener)
        except (OSError, ProtocolError, Refused) as error:
            if isinstance(error, Refused):
                print(f"hpc-workers on {self._identity.host}: {error}", flush=True)
