"""A named cluster from its coordinator's start to its end: letting clients in, the lease, and the claim's pulse."""

import asyncio
import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from workers import cluster_folder
from workers.cluster_folder import Claim
from workers.coordinator.admission import Arrival, Pass
from workers.coordinator.coordinator import Settings
from workers.coordinator.core.failover import first_number
from workers.coordinator.keeping import Kept
from workers.coordinator.loop import IoLoop
from workers.coordinator.values import HeldValue
from workers.errors import WorkersError
from workers.named.coordinator import NamedCoordinator
from workers.named.server.clients import ClientPeer, Clients
from workers.named.server.failover import Failover
from workers.net import tls
from workers.net.listening import Binding
from workers.protocol import requests as r
from workers.snapshot import cache
from workers.threads import Once

_TICK = 0.25
_LIVENESS = 60.0
_FIRST_CLIENT_WITHIN = 30.0
_LONGEST_PING_PAUSE = 30.0
_MOVE_SECONDS = 60.0
"""Seconds for kept values to come from their workers, once somebody has asked for the end and waits for it."""
_MAPS_LISTED, _NAME_SHOWN = 3, 40


def run(
    claim: Claim, dead: dict[str, Any] | None, credentials: tuple[bytes, bytes, bytes], say_served: Callable[[], None]
) -> None:
    """Serve the cluster until it has ended. `dead` is the claim of the last coordinator, unless that ended it."""
    io, ended, is_to_stop = IoLoop(spins=True), Once(), threading.Event()
    # A login node that shuts down sends SIGTERM, and that ends this process as a kill does: a successor may follow.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    async def live() -> None:
        cluster = NamedCluster(io, claim, credentials, is_to_stop)
        await cluster.start(dead)
        say_served()
        await cluster.end(await cluster.until_unwanted())

    io.soon(lambda: io.spawn(live()).add_done_callback(ended.settle))
    while not ended.wait(_TICK):
        _keep_claim(claim, is_to_stop)
    ended.outcome()[0].result()


def _keep_claim(claim: Claim, is_to_stop: threading.Event) -> None:
    """Renew the claim, and notice a request to stop. Off the loop, so that a busy coordinator does not look dead."""
    try:
        if claim.is_superseded():
            os._exit(0)  # its workers find the successor
        if claim.is_asked_to_stop():
            is_to_stop.set()
        if time.time() - claim.fields["pulse"] >= cluster_folder.PULSE_SECONDS:
            claim.update()
    except FileNotFoundError:
        is_to_stop.set()
    except OSError:  # the file system may be back in a moment
        pass


class _ServingCoordinator(NamedCoordinator):
    """A named cluster's coordinator, joined to its clients and to the roster that it leaves for a successor."""

    def __init__(self, io: IoLoop, clients: Clients, settings: Settings, claim: Claim) -> None:
        super().__init__(io, clients, settings)
        self._groups, self._membership = self._core.groups, self._core.membership
        clients.work_for(self, self._groups, self._membership)
        self.failover = Failover(io, self, self._core, clients, claim)

    def set_lease(self, lease: float) -> None:
        self.launches.lease = lease
        self._membership.set_lease(lease)

    def headcount(self) -> dict[str, int]:
        return {
            "workers": sum(group.at_work for group in self._groups.values()),
            "coming": sum(order.expected for group in self._groups.values() for order in group.orders),
        }


class NamedCluster:
    def __init__(self, io: IoLoop, claim: Claim, credentials: tls.Credentials, is_to_stop: threading.Event) -> None:
        self._io, self._claim, self._is_to_stop = io, claim, is_to_stop
        HeldValue.keys = iter(range(first_number(claim.generation), first_number(claim.generation + 1)))
        settings = Settings(Binding.parse(None), _LIVENESS, None, self._lease, False, claim.folder, claim.generation)
        self._clients = Clients()
        self._coordinator = coordinator = _ServingCoordinator(io, self._clients, settings, claim)
        coordinator.admission.credentials, self._failover = credentials, coordinator.failover
        self._wanted_at = time.monotonic() + _FIRST_CLIENT_WITHIN
        self._is_ending = False
        self._listed: object = None
        self._visitors: set[ClientPeer] = set()
        self._ended: asyncio.Future[None] = io.loop.create_future()

    @property
    def _lease(self) -> float:
        return float(self._claim.fields["lease"])

    async def start(self, dead: dict[str, Any] | None) -> None:
        admission, secret = self._coordinator.admission, os.urandom(32).hex()
        await admission.prepare_tls()
        address, ports = await self._failover.take_over(dead)
        admission.expect(Pass(secret, True, self._welcome, lambda _: None))
        self._claim.update(state=cluster_folder.SERVING, address=address, ports=ports, secret=secret, **self._summary())

    async def until_unwanted(self) -> str:
        """Serve until the lease is over or the cluster is asked to stop. Returns why it is to end."""
        while not self._is_to_stop.is_set():
            await asyncio.sleep(_TICK)
            self._failover.write()
            self._clients.review(min(self._lease / 4, _LONGEST_PING_PAUSE))
            self._clients.free_unneeded()
            self._claim.fields.update(self._summary())
            if await self._has_work():
                self._wanted_at = time.monotonic()
            elif not self._clients.attached and time.monotonic() > self._wanted_at + self._lease:
                return f"it had no client and no work for {self._lease:g} s, which is its lease"
        return "it was asked to"

    async def _has_work(self) -> bool:
        work = self._coordinator.named_work
        if self._clients.attached:  # the lease cannot end now, so the workers are spared the questions
            return work.is_running
        can_progress = await self._coordinator.services.progress.is_possible(work.calls)
        return can_progress or any(one.has_calls_to_come for one in work.maps)

    async def end(self, why: str) -> None:
        self._is_ending = True
        self._clients.log(f"ending, as {why}.")
        with contextlib.suppress(OSError):
            self._claim.update(state=cluster_folder.ENDING)
        await self._move_kept_values()
        await self._coordinator.serve(self._clients, r.Shutdown())
        self._failover.write()
        await self._store_the_rest()
        self._claim.fields.update(self._summary())
        with contextlib.suppress(OSError):
            for command in await self._io.blocking(self._claim.end):
                self._clients.tell(r.Notice(f"a job may be left, since this failed: {command}"))
        self._ended.set_result(None)
        await asyncio.sleep(0.01)  # whoever asked for the end is answered
        for visitor in self._visitors:
            visitor.link.close()
        if self._visitors:
            await asyncio.wait([visitor.link.closed for visitor in self._visitors], timeout=2)

    async def _move_kept_values(self) -> None:
        """Fetch from their workers the kept values that `saved` or named work refers to."""

        async def move() -> None:
            for value in HeldValue.reachable_from(self._coordinator.named_work.store.mentioned):
                if isinstance(value, Kept):
                    await self._coordinator.mover.move([value])
                    if value.contents is None and value.call is None:
                        self._clients.tell(r.Notice(f"a saved value on worker {value.home} cannot be moved to disk."))

        moving, deadline = self._io.spawn(move()), time.monotonic() + max(self._lease, _MOVE_SECONDS)
        while not moving.done() and time.monotonic() < deadline:
            await asyncio.wait([moving], timeout=_TICK)
            if self._is_to_stop.is_set():
                deadline = min(deadline, time.monotonic() + _MOVE_SECONDS)
        moving.cancel()

    async def _store_the_rest(self) -> None:
        """Write all that is unstored. The workers have gone, so it costs no allocation to wait for disk space."""
        work = self._coordinator.named_work
        work.store.put_contents()
        if (error := work.store.catch_up()) is not None:
            fate = "are lost" if self._is_to_stop.is_set() else "wait in memory for room, or for `workers stop`"
            self._clients.tell(r.Notice(f"saved values cannot be written ({error.strerror or error}), and {fate}."))
        while not self._is_to_stop.is_set() and (
            work.store.catch_up() or any(one.tally.waits_for_room for one in work.maps)
        ):
            await asyncio.sleep(_TICK)

    def _summary(self) -> dict[str, Any]:
        self._list_maps()
        maps = self._coordinator.named_work.maps[-_MAPS_LISTED:]
        return {
            **self._coordinator.headcount(),
            "clients": len(self._clients.attached),
            "maps": [(one.name[:_NAME_SHOWN], one.tally.done, one.work.total) for one in maps],
        }

    def _list_maps(self) -> None:
        """Write the list of maps for `workers clusters`. The claim has room for only a few."""
        maps = self._coordinator.named_work.maps
        listed = [(one.name, one.tally.done, one.work.total, len(one.tally.failed)) for one in maps]
        with contextlib.suppress(OSError):
            if listed != self._listed:
                cache.write(os.path.join(self._claim.folder, cluster_folder.MAPS_FILE), json.dumps(listed).encode())
                self._listed = listed

    def _welcome(self, arrival: Arrival) -> None:
        async def host(client: ClientPeer) -> None:
            self._visitors.add(client)
            await client.listen()
            self._visitors.remove(client)
            if client in self._clients.attached:
                # Time in which it could not be reached has already been counted against the lease.
                self._wanted_at = max(self._wanted_at, client.silent_since or time.monotonic())
                self._clients.leave(client)

        self._io.spawn(host(ClientPeer(arrival.link, self._serve)))

    def _serve(self, client: Any, request: r.Request) -> asyncio.Future[Any]:
        match request:
            case r.Shutdown():
                self._is_to_stop.set()
                return asyncio.shield(self._ended)
            case r.Attach(lease, process):
                client.process = process
                return self._io.spawn(self._attach(client, lease))
            case r.StartGroup() | r.AwaitWorkers() | r.CloseGroup():
                (work := self._clients.serve(client, request)).add_done_callback(lambda _: self._failover.write())
                return work
        return self._clients.serve(client, request)

    async def _attach(self, client: ClientPeer, lease: float | None) -> Any:
        if self._is_ending or self._is_to_stop.is_set():
            raise WorkersError("The cluster is ending.")
        self._wanted_at = min(self._wanted_at, time.monotonic())
        if lease is not None and lease != self._lease:
            self._claim.fields["lease"] = lease
            self._coordinator.set_lease(lease)
        return self._clients.attach(client)._replace(has_packages=bool(self._claim.fields["packages"]))
