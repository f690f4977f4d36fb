"""Finding the driver: dial all its addresses at once and, if none answers, listen and ask to be dialled."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from typing import Any

from workers.errors import LaunchError
from workers.net import tls
from workers.net.addresses import LOCAL, Endpoint, announcement, describe_failure
from workers.net.link import Link
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, WorkerIdentity, WorkerSide

_LISTEN_AFTER = 1.5
_REPEAT_ANNOUNCEMENT = 10.0
_HANDSHAKE_SECONDS = 30.0
_BY_HAND_SECONDS = 30.0
_LOOKUP_SECONDS = 2.0
_MAX_STRANGERS = 32


async def join(endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity, patience: float | None) -> Link:
    """`patience` is None for a worker started by hand: nobody reads its announcement, so it only dials."""
    return await _Search(endpoints, cookie, identity).run(patience)


class _Search:
    def __init__(self, endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity) -> None:
        self._endpoints = endpoints
        self._cookie = cookie
        self._identity = identity
        self._outcomes = {str(endpoint): "no answer" for endpoint in endpoints}
        self._refusals: dict[Endpoint, Refused] = {}
        self._turn = asyncio.Lock()
        self._joined: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, patience: float | None) -> Link:
        dials = [self._start(self._dial(endpoint)) for endpoint in self._endpoints]
        dialled = self._start(_all_done(dials))
        reversible = patience is not None and self._endpoints[0].host != LOCAL
        try:
            async with asyncio.timeout(_BY_HAND_SECONDS if patience is None else patience):
                await self._until(dialled, _LISTEN_AFTER if reversible else None)
                if reversible and not self._joined.done() and not self._is_unwanted():
                    await self._until(self._start(self._listen()), None)
        except TimeoutError:
            pass
        finally:
            for task in self._tasks:
                task.cancel()
        if self._joined.done():
            return self._joined.result()
        if refusals := [str(self._refusals[endpoint]) for endpoint in self._endpoints if endpoint in self._refusals]:
            others = "" if self._is_unwanted() else f" {self._tried()}"
            raise LaunchError(f"The worker on {self._identity.host} cannot join: {refusals[0]}{others}")
        raise LaunchError(f"The worker on {self._identity.host} could not reach the driver. {self._tried()}")

    def _is_unwanted(self) -> bool:
        """One refusal among many is not enough: an address such as 127.0.0.1 may lead to someone else's driver."""
        return self._refusals.keys() == set(self._endpoints)

    def _tried(self) -> str:
        return "It tried " + ", ".join(f"{address} ({outcome})" for address, outcome in self._outcomes.items()) + "."

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _until(self, task: asyncio.Task[None], timeout: float | None) -> None:
        either: list[asyncio.Future[Any]] = [self._joined, task]
        await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def _dial(self, endpoint: Endpoint) -> None:
        try:
            link = await Link.dial("127.0.0.1" if endpoint.host == LOCAL else endpoint.host, endpoint.port)
            self._outcomes[str(endpoint)] = "connected, but silent"
            await self._greet(link, secure=endpoint.host != LOCAL)
        except (OSError, ProtocolError, Refused) as error:
            self._outcomes[str(endpoint)] = describe_failure(error)
            if isinstance(error, Refused):
                self._refusals[endpoint] = error

    async def _listen(self) -> None:
        from workers.net.listening import listen_on  # most workers never listen, and all would pay for the import

        hosts = await self._own_hosts()
        with listen_on("") as listener:
            port = listener.getsockname()[1]
            line = announcement(Endpoint(host, port) for host in hosts)
            while not self._is_unwanted():
                # One write, so that the lines of several tasks do not mix.
                os.write(1, f"hpc-workers on {self._identity.host}: {self._tried()}\n{line}\n".encode())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REPEAT_ANNOUNCEMENT):
                        await self._accept(listener)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            if len(self._tasks) > len(self._endpoints) + _MAX_STRANGERS:
                sock.close()
            else:
                self._start(self._answer(sock))

    async def _answer(self, sock: socket.socket) -> None:
        # A refusal is not believed here: anyone can dial this port, and must not be able to end the worker.
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._greet(await Link.over(sock), secure=True)
        except (OSError, ProtocolError, Refused) as error:
            if isinstance(error, Refused):
                print(f"hpc-workers on {self._identity.host}: {error}", flush=True)

    async def _own_hosts(self) -> list[str]:
        """The addresses that face the driver, and the host's name. Connecting a UDP socket sends nothing."""
        import ipaddress

        hosts = []
        for endpoint in self._endpoints:
            for family in (socket.AF_INET, socket.AF_INET6):
                with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.setblocking(False)
                    if _family_of(endpoint.host) in (family, None):
                        connecting = asyncio.get_running_loop().sock_connect(probe, endpoint)
                        await asyncio.wait_for(connecting, _LOOKUP_SECONDS)
                        hosts.append(probe.getsockname()[0])
        outward = [host for host in hosts if not ipaddress.ip_address(host).is_loopback]
        return [*dict.fromkeys(outward), self._identity.host]

    async def _greet(self, link: Link, *, secure: bool) -> None:
        side = WorkerSide(self._cookie, self._identity)
        try:
            link.write(side.preamble())
            side.read_preamble(await link.read(handshake.PREAMBLE.size))
            if secure:
                await link.start_tls(tls.client_context(), server_side=False)
            async with self._turn, asyncio.timeout(_HANDSHAKE_SECONDS):  # several paths may work; one must join
                if self._joined.done():
                    raise asyncio.CancelledError
                link.write(side.hello(link.certificate))
                length = handshake.message_length(await link.read(handshake.LENGTH.size))
                side.read_verdict(await link.read(length), link.certificate)
                self._joined.set_result(link)
        except BaseException:
            link.abort()
            raise


def _family_of(host: str) -> socket.AddressFamily | None:
    """None for a name, which may have addresses of either."""
    import ipaddress

    try:
        return socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    except ValueError:
        return None


async def _all_done(tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.wait(tasks)
