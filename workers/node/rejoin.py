"""Getting a link back, the way that the first one came, for as long as the lease allows."""

import asyncio
import contextlib
import math
import socket
import sys
import time
from typing import Any

from workers.net.addresses import LOCAL, Endpoint, parse_address
from workers.net.resumable import ResumableLink, was_hung_up
from workers.net.silence import silence_limit
from workers.node.attempts import Attempts, Joined, connect
from workers.protocol.frames import ProtocolError
from workers.protocol.handshake import Refused, WorkerIdentity

_CONNECT_SECONDS, _HANDSHAKE_SECONDS, _PAUSE = 2.0, 10.0, 0.25
_REFUSED_SECONDS = 2.0
"""A port that refuses for this long has no driver behind it. A firewall that resets links may refuse for a moment."""
_DIALLED_WITHIN = 8.0
"""After a hang-up, a driver that still lives dials again within this long."""
_LONGEST_PAUSE = 3.0
_FIRST_LEASE = 30.0
"""Until the driver has said its own."""


class Rejoiner:
    def __init__(self, joined: Joined, identity: WorkerIdentity) -> None:
        self.link = ResumableLink(joined.link)
        self._secret, self._way, self._identity = joined.secret, joined.way, identity
        if isinstance(self._way, Endpoint) and self._way.host != LOCAL:
            with contextlib.suppress(OSError):  # so that no name need be looked up while the network is in trouble
                self._way = Endpoint(*joined.link.socket.getpeername()[:2])
        self._lease, self._silence = _FIRST_LEASE, 0.0
        self.folder: str | None = None
        """Of a named cluster, whose coordinator may end and have an heir."""

    def set_terms(self, liveness: float, lease: float) -> None:
        self._lease, self._silence = lease, silence_limit(liveness, lease)
        self.link.break_when_silent(self._silence)

    async def run(self) -> None:
        """Until it is cancelled, or the driver is given up. Either way the session ends with it."""
        try:
            while (joined := await self._next_link()) is not None:
                self._way = joined.way
                self.link.resume_on(joined.link)
        finally:
            self.link.abort()
            if isinstance(self._way, socket.socket):
                self._way.close()

    async def _next_link(self) -> Joined | None:
        attempts, broken = Attempts(self._secret, self._identity), asyncio.Event()
        self.link.on_break = broken.set
        if isinstance(self._way, socket.socket):  # the driver may be the first to notice a break
            attempts.start(attempts.accept(self._way))
        try:
            await attempts.until(attempts.start(self._hold_on(attempts, broken)))
        finally:
            attempts.cancel()
        return attempts.joined.result() if attempts.joined.done() else None

    async def _hold_on(self, attempts: Attempts, broken: asyncio.Event) -> None:
        """Returns when there is a new link, or no more hope of one."""
        if not self.link.is_broken:
            await broken.wait()
        hung_up = was_hung_up(self.link.failure)
        try:
            async with asyncio.timeout(self._lease - (0 if hung_up else self._silence)):
                if self.folder is not None:
                    await self._await_heir(attempts, self.folder)
                elif isinstance(self._way, Endpoint):
                    await self._dial(attempts, self._way)
                else:
                    await asyncio.sleep(_DIALLED_WITHIN if hung_up else math.inf)
        except TimeoutError:
            self._say(f"the driver could not be reached for {self._lease:g} s, which is its lease")
        except Refused:
            self._say("the driver has given this worker up")

    async def _dial(self, attempts: Attempts, endpoint: Endpoint) -> None:
        """Returns once it has a link, or the driver has ended. Raises Refused."""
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

    async def _await_heir(self, attempts: Attempts, folder: str) -> None:
        """Returns once it has a link, or the cluster has been ended. Raises Refused.

        An heir on the same host opens the same ports. One on another host can be found only if the folder is in sight.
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


async def _try(attempts: Attempts, endpoint: Endpoint) -> None:
    async with asyncio.timeout(_CONNECT_SECONDS):
        link = await connect(endpoint)
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        await attempts.greet(link, endpoint)


def _addresses_in(claim: dict[str, Any], own_host: str) -> list[Endpoint]:
    if not claim.get("address"):
        return []
    if claim["host"] == own_host:
        return [Endpoint("127.0.0.1", claim["ports"][0])]
    return [one for one in parse_address(claim["address"]) if one.host != "127.0.0.1"]
