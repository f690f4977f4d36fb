"""One cluster's coordinator: the core, and the parts around it that do its I/O. All of it runs on the loop."""

import asyncio
import functools
import inspect
from typing import Any, NamedTuple

from workers.coordinator.admission import Admission, Arrival, Contact
from workers.coordinator.core.allocations import Order
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.gang_run import Rank
from workers.coordinator.core.outside import Hooks
from workers.coordinator.core.workers import Worker
from workers.coordinator.keeping import Mover
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.manager_calls import ManagerCalls
from workers.coordinator.peers import Peer
from workers.coordinator.replay import Replay
from workers.coordinator.roster import GroupRequests, Roster
from workers.coordinator.services import Services
from workers.coordinator.shortcut import Shortcut
from workers.coordinator.watching.looking import Debugging
from workers.coordinator.watching.monitor_socket import MonitorSocket
from workers.coordinator.watching.watch import Monitor
from workers.net.listening import Binding
from workers.net.resumable import ResumableLink
from workers.protocol import messages, requests
from workers.protocol.calls import DRIVER_ID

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
    """The named cluster's folder, or empty."""
    generation: int = 0
    """How many coordinators a named cluster has had, with this one."""


class Coordinator:
    def __init__(self, io: IoLoop, driver: Peer, settings: Settings) -> None:
        self._io, self._driver, self._settings = io, driver, settings
        self.links: dict[int, WorkerLink] = {}
        """The links of the workers that have a runner, by id."""
        self.admission = Admission(io, settings.binding, lambda text: driver.tell(requests.Notice(text)))
        self.launches = ManagerCalls(
            io, self.admission, driver, settings.log_dir, settings.lease, bool(settings.folder), self._welcome
        )
        links, changes = self.links, self.launches.changes
        self.mover, self._debugging = Mover(io, self._peer_of, driver), Debugging(driver)
        hooks = Hooks(
            self.mover.choose_spare,
            self.mover.before_leaving,
            has_made_calls=lambda worker: worker in links and bool(links[worker].peer.calls),
            is_debugged=lambda worker: worker in links and self._debugging.involves(links[worker].peer),
        )
        self._core = core = ClusterCore(self.launches, hooks, settings.liveness, settings.lease, settings.generation)
        groups, placement, membership = core.groups, core.placement, core.membership
        self._new_link = functools.partial(
            WorkerLink, self.admission, io, placement, membership, core.absences, driver, self, bool(core.generation)
        )
        self.services = Services(
            io,
            placement,
            membership,
            core.nesting,
            core.deadlines,
            core.waits,
            links,
            driver,
            self.mover,
            self._peer_of,
        )
        self.shortcut = Shortcut(io, placement, core.locality, links)
        self.replay = Replay(io, groups, placement, membership, links, settings.debug)
        self._watch = Monitor(io, groups, membership, core.queued, links, driver, self._debugging)
        roster = Roster(groups, placement, membership, core.packing, links, changes, driver)
        answerers = roster, GroupRequests(core, changes, driver), self._watch
        self._answerers = {kind: one.answer for one in answerers for kind in one.REQUESTS}
        self._monitor_socket = MonitorSocket(io, self.serve)

    def serve(self, peer: Peer, request: requests.Request) -> asyncio.Future[Any]:
        """Answer a client's request. One that needs no waiting is done at once, to keep the client's order."""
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
        line = self._new_link(worker, link, contact)
        line.meter = self._watch.meter_for(worker)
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
        self._debugging.runner_went(link.peer)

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
        return self._answerers.get(type(request), self.services.answer)(peer, request)

    def _peer_of(self, peer_id: int) -> Peer | None:
        return self._driver if peer_id == DRIVER_ID else link.peer if (link := self.links.get(peer_id)) else None

    def _welcome(self, order: Order, arrival: Arrival) -> None:
        def connect(worker: Worker) -> WorkerLink:
            return self.connect(worker, ResumableLink(arrival.link), self.admission.contact_of(arrival))

        who = arrival.identity
        if not self._core.admit(order, who.host, (who.job, who.slot, who.siblings), connect, self.launches.note_start):
            ResumableLink(arrival.link).abort()  # which tells it not to come back

    async def _close_extensions(self) -> None:
        """Close what a subclass has added, once the workers have gone."""

    async def _shut_down(self) -> None:
        self._core.close()
        await self.launches.changes.until(lambda: self._core.is_empty)
        self._core.finish_closing()
        await self._close_extensions()
        self._monitor_socket.close()
        self._watch.close()
        await self.admission.close()
