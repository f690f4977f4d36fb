"""A supervisor's link to the coordinator: making it, and getting it back."""

import asyncio
import contextlib
import math
import os
import socket
import sys
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

from workers.errors import LaunchError
from workers.net import tls
from workers.net.addresses import LOCAL, Endpoint, announcement, describe_failure, parse_address
from workers.net.link import Link
from workers.net.resumable import ResumableLink, silence_limit, was_hung_up
from workers.protocol import handshake
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, WorkerIdentity, WorkerSide

# Attempts at a link to the driver, dialled or accepted. The first that passes the handshake wins.

_HANDSHAKE_SECONDS = 30.0
_MAX_STRANGERS = 32


class Joined(NamedTuple):
    link: Link
    secret: str
    """The session's secret, if this link began a session."""
    way: Endpoint | socket.socket
    """What was dialled, or the listener on which the driver came."""


async def connect(endpoint: Endpoint) -> Link:
    return await Link.dial("127.0.0.1" if endpoint.host == LOCAL else endpoint.host, endpoint.port)


class LinkAttempts:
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
        """Do the worker's side of the handshake on the link. Raises OSError, ProtocolError or Refused."""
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


# Finding the driver: dial all its addresses at once and, if none answers, listen and ask to be dialled.

_LISTEN_AFTER = 1.5
_REPEAT_ANNOUNCEMENT = 10.0
_BY_HAND_SECONDS = 30.0
_LOOKUP_SECONDS = 2.0


async def join(endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity, patience: float | None) -> Joined:
    """Find the driver and join it.

    `patience` is None for a worker started by hand: nobody reads its announcement, so it only dials.
    """
    return await _Search(endpoints, cookie, identity).run(patience)


class _Search:
    def __init__(self, endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity) -> None:
        self._endpoints = endpoints
        self._identity = identity
        self._outcomes = {str(endpoint): "no answer" for endpoint in endpoints}
        self._refusals: dict[Endpoint, Refused] = {}
        self._attempts = LinkAttempts(cookie, identity)
        self._listener: socket.socket | None = None

    async def run(self, patience: float | None) -> Joined:
        attempts = self._attempts
        dials = [attempts.start(self._dial(endpoint)) for endpoint in self._endpoints]
        dialled = attempts.start(_all_done(dials))
        reversible = patience is not None and self._endpoints[0].host != LOCAL
        try:
            async with asyncio.timeout(_BY_HAND_SECONDS if patience is None else patience):
                await attempts.until(dialled, _LISTEN_AFTER if reversible else None)
                if reversible and not attempts.joined.done() and not self._is_unwanted():
                    await attempts.until(attempts.start(self._listen()))
        except TimeoutError:
            pass
        finally:
            attempts.cancel()
            is_needed = attempts.joined.done() and attempts.joined.result().way is self._listener
            if self._listener is not None and not is_needed:  # otherwise the driver dials it again after a break
                asyncio.get_running_loop().call_soon(self._listener.close)  # once the loop has stopped watching it
        if attempts.joined.done():
            return attempts.joined.result()
        if refusals := [str(self._refusals[endpoint]) for endpoint in self._endpoints if endpoint in self._refusals]:
            others = "" if self._is_unwanted() else f" {self._tried()}"
            raise LaunchError(f"The worker on {self._identity.host} cannot join: {refusals[0]}{others}")
        raise LaunchError(f"The worker on {self._identity.host} could not reach the driver. {self._tried()}")

    def _is_unwanted(self) -> bool:
        """Whether every address has refused the worker.

        One is not enough: 127.0.0.1 may lead to someone else's driver.
        """
        return self._refusals.keys() == set(self._endpoints)

    def _tried(self) -> str:
        return "It tried " + ", ".join(f"{address} ({outcome})" for address, outcome in self._outcomes.items()) + "."

    async def _dial(self, endpoint: Endpoint) -> None:
        try:
            link = await connect(endpoint)
            self._outcomes[str(endpoint)] = "connected, but silent"
            await self._attempts.greet(link, endpoint)
        except (OSError, ProtocolError, Refused, RuntimeError) as error:  # looking up a name takes a thread
            self._outcomes[str(endpoint)] = describe_failure(error)
            if isinstance(error, Refused):
                self._refusals[endpoint] = error

    async def _listen(self) -> None:
        from workers.net.listening import listen_on  # most workers never listen, and all would pay for the import

        hosts = await self._own_hosts()
        self._listener = listen_on("")
        port = self._listener.getsockname()[1]
        line = announcement(Endpoint(host, port) for host in hosts)
        self._attempts.start(self._attempts.accept(self._listener))
        while not self._is_unwanted():
            # One write, so that the lines of several tasks do not mix.
            os.write(1, f"hpc-workers on {self._identity.host}: {self._tried()}\n{line}\n".encode())
            await asyncio.sleep(_REPEAT_ANNOUNCEMENT)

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


def _family_of(host: str) -> socket.AddressFamily | None:
    """The family of an IP address. None for a name, which may have addresses of either."""
    import ipaddress

    try:
        return socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    except ValueError:
        return None


async def _all_done(tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.wait(tasks)


# Getting a link back, the way that the first one came, for as long as the lease allows.

_CONNECT_SECONDS, _REJOIN_HANDSHAKE_SECONDS, _PAUSE = 2.0, 10.0, 0.25
_REFUSED_SECONDS = 2.0
"""Seconds of refusals after which a port has no driver. A firewall that resets links may refuse for a moment."""
_DIALLED_WITHIN = 8.0
"""The seconds within which a driver that still lives dials again after a hang-up."""
_LONGEST_PAUSE = 3.0
_FIRST_LEASE = 30.0
"""The lease in seconds, until the driver has said its own."""


class Rejoiner:
    def __init__(self, joined: Joined, identity: WorkerIdentity) -> None:
        self.link = ResumableLink(joined.link)
        self._secret, self._way, self._identity = joined.secret, joined.way, identity
        if isinstance(self._way, Endpoint) and self._way.host != LOCAL:
            with contextlib.suppress(OSError):  # so that no name need be looked up while the network is in trouble
                self._way = Endpoint(*joined.link.socket.getpeername()[:2])
        self._lease, self._silence = _FIRST_LEASE, 0.0
        self.folder: str | None = None
        """The folder of a named cluster, whose coordinator may end and have a successor."""

    def set_terms(self, liveness: float, lease: float) -> None:
        self._lease, self._silence = lease, silence_limit(liveness, lease)
        self.link.break_when_silent(self._silence)

    async def run(self) -> None:
        """Keep restoring the link, until cancelled or the driver is given up. Either way the session ends with it."""
        try:
            while (joined := await self._next_link()) is not None:
                self._way = joined.way
                self.link.resume_on(joined.link)
        finally:
            self.link.abort()
            if isinstance(self._way, socket.socket):
                self._way.close()

    async def _next_link(self) -> Joined | None:
        attempts, broken = LinkAttempts(self._secret, self._identity), asyncio.Event()
        self.link.on_break = broken.set
        if isinstance(self._way, socket.socket):  # the driver may be the first to notice a break
            attempts.start(attempts.accept(self._way))
        try:
            await attempts.until(attempts.start(self._hold_on(attempts, broken)))
        finally:
            attempts.cancel()
        return attempts.joined.result() if attempts.joined.done() else None

    async def _hold_on(self, attempts: LinkAttempts, broken: asyncio.Event) -> None:
        """Wait for a break, and then for a new link. Returns when there is one, or no more hope of one."""
        if not self.link.is_broken:
            await broken.wait()
        hung_up = was_hung_up(self.link.failure)
        try:
            async with asyncio.timeout(self._lease - (0 if hung_up else self._silence)):
                if self.folder is not None:
                    await self._await_successor(attempts, self.folder)
                elif isinstance(self._way, Endpoint):
                    await self._dial(attempts, self._way)
                else:
                    await asyncio.sleep(_DIALLED_WITHIN if hung_up else math.inf)
        except TimeoutError:
            self._say(f"the driver could not be reached for {self._lease:g} s, which is its lease")
        except Refused:
            self._say("the driver has given this worker up")

    async def _dial(self, attempts: LinkAttempts, endpoint: Endpoint) -> None:
        """Dial until there is a link, or the driver has ended. Raises Refused."""
        refusals = 0
        while True:
            try:
                return await _try(attempts, endpoint)
            except (OSError, ProtocolError) as error:
                # A tunnel to a driver that has ended does not refuse: it accepts, and hangs up.
                is_refusal = isinstance(error, ConnectionRefusedError | ConnectionResetError | BrokenPipeError)
                refusals = refusals + 1 if is_refusal else 0
            if refusals > (0 if endpoint.host == LOCAL else _REFUSED_SECONDS / _PAUSE):
                return
            await asyncio.sleep(_PAUSE)

    async def _await_successor(self, attempts: LinkAttempts, folder: str) -> None:
        """Dial a named cluster's coordinator or its successor, until there is a link or the cluster ends.

        Raises Refused.

        A successor on the same host opens the same ports. One on another host is found only if the folder is in sight.
        """
        from workers import cluster_folder

        async def dial(endpoint: Endpoint) -> None:
            with contextlib.suppress(OSError, ProtocolError):
                await _try(attempts, endpoint)

        began, was_in_sight = time.monotonic(), False
        while True:
            claim = await asyncio.to_thread(cluster_folder.peek, folder)
            if was_in_sight if claim is None else claim.get("state") == cluster_folder.ENDED:
                return self._say("its cluster has been ended")
            was_in_sight = claim is not None
            if isinstance(self._way, Endpoint):
                await asyncio.gather(*map(dial, {self._way, *_addresses_in(claim or {}, self._identity.host)}))
            await asyncio.sleep(min(_LONGEST_PAUSE, _PAUSE + (time.monotonic() - began) / 20))

    def _say(self, why: str) -> None:
        with contextlib.suppress(OSError):  # whoever read this may be gone too
            print(f"hpc-workers on {self._identity.host}: leaving, as {why}.", file=sys.stderr, flush=True)


async def _try(attempts: LinkAttempts, endpoint: Endpoint) -> None:
    async with asyncio.timeout(_CONNECT_SECONDS):
        link = await connect(endpoint)
    async with asyncio.timeout(_REJOIN_HANDSHAKE_SECONDS):
        await attempts.greet(link, endpoint)


def _addresses_in(claim: dict[str, Any], own_host: str) -> list[Endpoint]:
    if not claim.get("address"):
        return []
    if claim["host"] == own_host:
        return [Endpoint("127.0.0.1", claim["ports"][0])]
    return [one for one in parse_address(claim["address"]) if one.host != "127.0.0.1"]
