"""Finding the driver: dial all its addresses at once and, if none answers, listen and ask to be dialled."""

import asyncio
import contextlib
import os
import socket

from workers.errors import LaunchError
from workers.net.addresses import LOCAL, Endpoint, announcement, describe_failure
from workers.node.attempts import Attempts, Joined, connect
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, WorkerIdentity

_LISTEN_AFTER = 1.5
_REPEAT_ANNOUNCEMENT = 10.0
_BY_HAND_SECONDS = 30.0
_LOOKUP_SECONDS = 2.0


async def join(endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity, patience: float | None) -> Joined:
    """`patience` is None for a worker started by hand: nobody reads its announcement, so it only dials."""
    return await _Search(endpoints, cookie, identity).run(patience)


class _Search:
    def __init__(self, endpoints: list[Endpoint], cookie: str, identity: WorkerIdentity) -> None:
        self._endpoints = endpoints
        self._identity = identity
        self._outcomes = {str(endpoint): "no answer" for endpoint in endpoints}
        self._refusals: dict[Endpoint, Refused] = {}
        self._attempts = Attempts(cookie, identity)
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
        """One refusal among many is not enough: an address such as 127.0.0.1 may lead to someone else's driver."""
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
    """None for a name, which may have addresses of either."""
    import ipaddress

    try:
        return socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    except ValueError:
        return None


async def _all_done(tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.wait(tasks)
