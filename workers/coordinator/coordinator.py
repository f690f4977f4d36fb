"""One cluster's coordinator: the core, and the parts around it that do its I/O. All of it runs on the loop."""

import asyncio
import inspect
from typing import Any, NamedTuple

from workers.coordinator.admission import Admission, Arrival, Contact
from workers.coordinator.core.allocations import Order
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.gang_run import Rank
from workers.coordinator.core.workers import Worker
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.manager_calls import ManagerCalls
from workers.coordinator.peers import Peer
from workers.coordinator.replay import Replay
from workers.coordinator.roster import Roster
from workers.coordinator.services import Services
from workers.coordinator.watching.monitor_socket import MonitorSocket
from workers.coordinator.watching.watch import Monitor
from workers.net.listening import Binding
from workers.net.resumable import ResumableLink
from workers.protocol import messages, requests

# What the ranks of a gang ask of the coordinator.


def _answer_rank(peer: Peer, request: requests.Meet | requests.RankRaised) -> asyncio.Future[Any] | None:
    rank = peer.asking_call
    assert isinstance(rank, Rank)
    if isinstance(request, requests.RankRaised):
        rank.run.raised(rank, request.outcome, request.error, lost_a_peer=request.lost_a_peer)
        return None
    met: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    rank.run.meet(rank, request.value, lambda values: None if met.done() else met.set_result(values))
    return met


# The coordinator


class Settings(NamedTuple):
    binding: Binding
    liveness: float
    log_dir: str | None
    lease: float
    debug: bool = False
    folder: str = ""
    """Of a named cluster."""
    generation: int = 0
    """How many coordinators a named cluster has had, with this one."""


class Coordinator:
    def __init__(self, io: IoLoop, driver: Peer, settings: Settings) -> None:
        self._io, self._driver, self._settings = io, driver, settings
        self.links: dict[int, WorkerLink] = {}
        """Of the workers that have a runner, by id."""
        self.admission = Admission(io, settings.binding, lambda text: driver.tell(requests.Notice(text)))
        self.launches = ManagerCalls(
            io, self.admission, driver, settings.log_dir, settings.lease, bool(settings.folder), self._welcome
        )
        self.core = ClusterCore(self.launches, settings.liveness, settings.lease, settings.generation)
        self.services = Services(io, self.core, self.links, driver)
        self._roster = Roster(self.core, self.links, self.launches.changes, driver)
        self.replay = Replay(io, self.core, self.links, settings.debug)
        self._watch = Monitor(io, self.core, self.links, driver)
        self._monitor_socket = MonitorSocket(io, self.serve)

    def serve(self, peer: Peer, request: requests.Request) -> asyncio.Future[Any]:
        """What needs no waiting is done at once, so that it keeps its place among the client's other messages."""
        answer: asyncio.Future[Any]
        try:
            value = self._answer(peer, request)
        except Exception as error:
            (answer := self._io.loop.create_future()).set_exception(error)
            return answer
        if isinstance(value, asyncio.Future):
            return value
        if inspect.iscoroutine(value):
            return self._io.spawn(value)
        (answer := self._io.loop.create_future()).set_result(value)
        return answer

    def connect(self, worker: Worker, link: ResumableLink, contact: Contact) -> WorkerLink:
        line = WorkerLink(worker, link, contact, self.admission, self._io, self.core, self._driver, self)
        line.meter = self._watch.meter_for(worker, self.core.groups[worker.order.group].manager)
        if self._settings.folder:
            line.command(messages.NAMED, self._settings.folder)
        self._io.loop.call_soon(line.listen)
        return line

    def runner_came(self, link: WorkerLink) -> None:
        self.links[link.worker.id] = link
        self.replay.prepare(link)

    def runner_went(self, link: WorkerLink) -> None:
        del self.links[link.worker.id]
        self.services.runner_went(link)
        self._watch.debugging.runner_went(link.peer)

    def open_descriptors(self) -> list[int]:
        direct = [number for link in list(self.links.values()) for number in link.open_descriptors()]
        return [*self.admission.open_descriptors(), *self._monitor_socket.open_descriptors(), *direct]

    def _answer(self, peer: Peer, request: requests.Request) -> Any:
        match request:
            case requests.Put() | requests.Take():  # first, as no others come as often
                return self.services.use_channel(peer, request)
            case requests.Everywhere(spec):
                return self.replay.everywhere(spec, peer.as_caller)
            case requests.Meet() | requests.RankRaised() if peer.worker:
                return _answer_rank(peer, request)
            case requests.Shutdown():
                return self._shut_down()
            case requests.CloseGroup() | requests.ReleaseGroup():
                self._io.loop.call_soon(self.replay.forget_unneeded)
            case requests.OpenGroup() if not self._settings.folder:
                self._monitor_socket.open()
            case _ if type(request) in self._watch.REQUESTS:
                return self._watch.answer(peer, request)
        answer = self._roster.answer(peer, request)
        return self.services.answer(peer, request) if answer is NotImplemented else answer

    def _welcome(self, order: Order, arrival: Arrival) -> None:
        group, identity = self.core.groups.get(order.group), arrival.identity
        claim = identity.job, identity.slot, identity.siblings
        if group is None or (place := self.core.launching.slot_for(group, order, *claim)) is None:
            ResumableLink(arrival.link).abort()  # which tells it not to come back
            return

        link, contact = ResumableLink(arrival.link), self.admission.contact_of(arrival)
        allocation = place[0]
        self.core.has_had_workers = True
        is_local = allocation.open_ended or group.manager.loopback
        if not is_local and allocation.note_arrival(place[1], self.core.membership.last_id):
            self.launches.note_start(allocation)
        self.core.membership.join(order, *place, identity.host, lambda worker: self.connect(worker, link, contact))

    async def _close_extensions(self) -> None:
        """For a subclass, once the workers have gone."""

    async def _shut_down(self) -> None:
        self.core.close()
        groups = self.core.groups.values()
        await self.launches.changes.until(lambda: not any(group.orders or group.workers for group in groups))
        self.core.placement.review()
        await self._close_extensions()
        self._monitor_socket.close()
        self._watch.close()
        await self.admission.close()
