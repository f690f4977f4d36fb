"""What a named cluster's coordinator leaves for a successor, and taking over what the last one left."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from managers.base import ClusterManager
from managers.launch import Launch
from workers import cluster_folder
from workers.cluster_folder import ROSTER, Claim
from workers.coordinator.admission import Contact, HowConnected
from workers.coordinator.core import failover
from workers.coordinator.core.allocations import Order
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.failover import GroupEntry
from workers.coordinator.core.groups import Group
from workers.coordinator.core.workers import Worker
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.named.coordinator import NamedCoordinator
from workers.named.server.clients import Clients
from workers.net.addresses import parse_address
from workers.net.resumable import ResumableLink
from workers.protocol.bundles import bundle, bundle_call, unbundle, unbundle_call
from workers.protocol.calls import DRIVER_ID, CallSpec
from workers.protocol.requests import Notice

_STEPS = "everywhere"
_SHORT_ROSTER = 256


class StoredRoster(NamedTuple):
    versions: Sequence[str] = ()
    last_id: int = DRIVER_ID
    ports: Sequence[int] = (0, 0)
    """The coordinator's ports: with TLS, and on loopback."""
    groups: Sequence[Any] = ()


_EPOCH = time.time() - time.monotonic()


class _Rejoined(NamedTuple):
    entry: GroupEntry
    manager: ClusterManager
    launches: dict[str, Sequence[Launch]]


class Failover:
    def __init__(
        self, io: IoLoop, coordinator: NamedCoordinator, core: ClusterCore, clients: Clients, claim: Claim
    ) -> None:
        self._io, self._coordinator, self._clients, self._claim = io, coordinator, clients, claim
        self._core, self._store = core, coordinator.named_work.store
        self._own = self._written = StoredRoster(claim.fields["versions"])
        self._places: dict[int, tuple[int, ...]] = {}
        """Each `everywhere` step's place among those of all generations, by its number in this one."""
        coordinator.replay.on_record, coordinator.replay.on_drop = self._store_step, self._drop_step

    def _write_soon(self) -> None:
        """Write the roster soon, as a successor turns away a worker not in it. A long one waits for the next tick."""
        if self._core.worker_count <= _SHORT_ROSTER:
            self._io.loop.call_soon(self.write)

    def write(self) -> None:
        last_id, groups = failover.roster_of(self._core, _EPOCH)
        roster = self._own._replace(last_id=last_id, groups=groups)
        if roster != self._written:
            self._store.put_when_possible(ROSTER, "", bundle(roster))
        self._written = roster
        self._store.catch_up()

    async def take_over(self, dead: dict[str, Any] | None) -> tuple[str, Sequence[int]]:
        """Take over what the last coordinator left, and return this one's address and ports.

        `dead` is the last claim, if its coordinator died.
        """
        os.makedirs(os.path.join(self._claim.folder, cluster_folder.GUARDS), exist_ok=True)
        guards = cluster_folder.guards_in(self._claim.folder)
        roster = next((StoredRoster(*unbundle(one)[0]) for one in self._store.load(ROSTER)), StoredRoster())
        is_own_version = tuple(roster.versions) == tuple(self._own.versions)
        may_be_waiting = dead is not None and is_own_version and time.time() - dead["pulse"] < dead["lease"]
        entries = list(map(GroupEntry.of, roster.groups)) if may_be_waiting else []
        self._clients.launch_configs.load({entry.name for entry in entries})
        groups = [group for entry in entries if (group := await self._rejoin(entry)) is not None]
        await self._cancel_the_rest(guards, {name for group in groups for name in group.launches})

        # From here on nothing is awaited: a worker that is let in must find its place, and its calls.
        addresses = [self._listen(port if groups else 0, loopback=bool(at)) for at, port in enumerate(roster.ports)]
        failover.continue_ids(self._core, roster.last_id)
        for group in groups:
            self._inherit(group)
        self._recover_work(go_on=bool(groups))
        for group in groups:
            failover.resume_group(self._core, group.entry)
        if dead is not None:
            self._tell_of(dead, may_be_waiting)
        ports = [parse_address(address)[0].port for address in addresses]
        self._own, self._clients.on_join = self._own._replace(ports=ports), self._write_soon
        self.write()
        return addresses[0], ports

    async def _rejoin(self, entry: GroupEntry) -> _Rejoined | None:
        try:
            group = _Rejoined(entry, self._clients.launch_configs.manager_of(entry.name), {})
        except Exception as error:
            self._notify(f"a group of workers cannot be taken over, since its manager cannot be loaded: {error!r}")
            return None
        for stored in entry.orders:
            order = Order(entry.name, None, 0, elastic=False)
            order.name, why = stored.name, "they end with the process that started them."
            try:
                if None not in stored.memos:
                    rejoin = self._coordinator.launches.rejoin
                    group.launches[stored.name] = await self._io.blocking(rejoin, group.manager, order, stored.memos)
                    continue
            except Exception as error:
                why = str(error)
            self._notify(f"the workers of {group.manager!r} cannot be taken over: {why}")
        return group

    async def _cancel_the_rest(self, guards: list[str], rejoined: set[str]) -> None:
        """Cancel the jobs that were not rejoined, by running their guards. A rejoined launch has made new guards."""
        outdated = {path for path in guards if os.path.basename(path).partition(".")[0] in rejoined}
        for path in outdated:
            os.unlink(path)
        for command in await self._io.blocking(cluster_folder.run_guards, sorted(set(guards) - outdated)):
            self._notify(f"a job of the last coordinator may be left, since this failed: {command}")

    def _listen(self, former_port: int, *, loopback: bool) -> str:
        with contextlib.suppress(OSError):
            return self._coordinator.admission.address(loopback=loopback, ports=range(former_port, former_port + 1))
        return self._coordinator.admission.address(loopback=loopback)

    def _inherit(self, rejoined: _Rejoined) -> None:
        coordinator, generation, links = self._coordinator, self._claim.generation, list[WorkerLink]()

        def admit(group: Group, order: Order) -> None:
            order.script = self._clients.launch_configs.script_of(group.name)
            coordinator.launches.admit(group, order)

        def connect(worker: Worker, stored: Any) -> WorkerLink:
            contact = Contact(stored[0], HowConnected(*stored[1]), stored[2])
            links.append(coordinator.connect(worker, ResumableLink(None, successor=generation), contact))
            return links[-1]

        failover.take_over(self._core, *rejoined, admit, connect, time.monotonic(), _EPOCH)
        for link in links:
            link.inherit_runner(generation, self._store.ref)
            coordinator.links[link.worker.id] = link

    def _recover_work(self, *, go_on: bool) -> None:
        work, snapshots = self._coordinator.named_work, self._clients.snapshots
        work.recover(go_on=go_on)
        if go_on:
            snapshots.load()
            steps = sorted(map(unbundle_call, self._store.load(_STEPS)), key=lambda step: step[0])
            self._places = {self._coordinator.replay.inherit(spec): tuple(place) for place, spec in steps}
        else:
            snapshots.clear()
            self._store.clear(_STEPS)
        self._store.drop_unused_values()
        for path in self._store.damaged:
            self._notify(f"{path} is damaged. What it held is left out, and map items among that run again.")

    def _store_step(self, number: int, spec: CallSpec) -> None:
        self._places[number] = place = self._claim.generation, number
        self._store.put_when_possible(_STEPS, place, bundle_call(place, spec))

    def _drop_step(self, number: int) -> None:
        self._store.remove(_STEPS, self._places.pop(number))

    def _tell_of(self, dead: dict[str, Any], may_be_waiting: bool) -> None:
        when, count = time.strftime("%Y-%m-%d %H:%M", time.localtime(dead["pulse"])), self._core.worker_count
        text = f"the cluster's coordinator on {dead['host']} died at {when}. A new one "
        if may_be_waiting:
            self._notify(f"{text}takes over its {count} worker{'s' * (count != 1)}.")
        else:
            self._notify(
                f"{text}has its results, but not its workers: their lease is over, or their version is another."
            )

    def _notify(self, text: str) -> None:
        self._clients.tell(Notice(text))
