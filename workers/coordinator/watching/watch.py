"""What clients may ask of the coordinator about what the cluster does and has used. Runs on the loop."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from managers.launch import State
from workers.coordinator.core.groups import Group, groups_of
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.workers import Worker
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.metering.accounts import Accounts, FunctionTotals, WorkerSource, asked_of
from workers.coordinator.metering.meter import Meter
from workers.coordinator.peers import Peer
from workers.coordinator.watching import looking
from workers.coordinator.watching.looking import Debugging
from workers.coordinator.watching.stalls import Stalls
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID, Target
from workers.protocol.views import Asked, Example, JobView, MapView, Overview, Stack, Usage, WorkerView

# The jobs and maps of a cluster, as `workers top` lists them.

_MOST_MAPS, _ENDED_MAPS = 100, 3


class Maps:
    """The running and the last ended maps, as their clients report them."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[Peer, MapView]] = {}
        self._ended: deque[MapView] = deque(maxlen=_ENDED_MAPS)

    def hear(self, peer: Peer, news: requests.MapProgress) -> None:
        left = None if news.total is None or not news.rate else (news.total - news.done - news.failed) / news.rate
        view = MapView(news.name, news.done, news.failed, news.total, news.rate, left, news.has_ended)
        if not news.has_ended:
            self._running[news.key] = peer, view
            if len(self._running) > _MOST_MAPS:
                del self._running[next(iter(self._running))]
        elif self._running.pop(news.key, None) is not None:
            self._ended.appendleft(view._replace(time_to_go=None))

    def views(self) -> list[MapView]:
        return [*(view for peer, view in self._running.values() if not peer.is_gone), *self._ended]


def job_views(groups: Mapping[str, Group], links: Mapping[int, WorkerLink]) -> Iterator[JobView]:
    for group in groups.values():
        manager = repr(group.manager)
        for order in group.orders:
            if not order.is_submitted:
                yield JobView("", manager, "submitting", "", 0, order.expected, None)
            for allocation in (one for one in order.allocations if one.is_held):
                readings = [links[worker].meter.readings for worker in allocation.workers.values() if worker in links]
                ends = [one.last_at + one.last.time_left for one in readings if one.last.time_left is not None]
                # A job's status is looked up only while workers are awaited.
                state = State.RUNNING if readings or allocation.open_ended else allocation.status.state
                reason = allocation.status.reason if allocation.expected else ""
                left = max(0.0, min(ends) - time.monotonic()) if ends else None
                counts = len(allocation.workers), allocation.expected
                yield JobView(allocation.launch.job_id, manager, state.value, reason, *counts, left)


# The requests

_MOST_MANAGERS = 100
_OTHERS = Asked("other managers", (), False, None)


class Monitor:
    REQUESTS: tuple[type, ...] = (r.ShowStacks, r.ShowOverview, r.ShowUsage, r.MapProgress, r.ItemFailed, r.NotableItem)
    REQUESTS += (r.OpenDebugger, r.Prompt, r.CloseDebugger)

    def __init__(
        self,
        io: IoLoop,
        groups: Mapping[str, Group],
        membership: Membership,
        queued: Callable[[], tuple[int, tuple[str, ...]]],
        links: Mapping[int, WorkerLink],
        driver: Peer,
        debugging: Debugging,
    ) -> None:
        self._groups, self._membership, self._queued = groups, membership, queued
        self._links, self._driver, self._debugging = links, driver, debugging
        stalls = Stalls(io, links, driver, self._debugging)
        self._accounts: Accounts = Accounts(lambda: stalls.watch(self._accounts))
        self._maps = Maps()
        self._sources: dict[Asked, WorkerSource] = {}
        self._resting: set[Meter] = set()

    def meter_for(self, worker: Worker) -> Meter:
        asked = asked_of(manager := self._groups[worker.order.group].manager)
        if asked not in self._sources and len(self._sources) >= _MOST_MANAGERS:
            asked = _OTHERS
        source = self._sources.setdefault(asked, WorkerSource(asked))
        return Meter(worker, source, self._accounts, self._resting, manager.loopback and not manager.open_ended)

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        match request:
            case r.ShowStacks(workers):
                return self._stacks(workers)
            case r.ShowOverview(target):
                return self._overview(target)
            case r.ShowUsage():
                return self._fresh_usage()
            case r.MapProgress():
                self._maps.hear(peer, request)
                if request.unrun and self._membership.has_had_workers:
                    self._accounts.function(request.name).runs -= request.unrun
            case r.ItemFailed(name, item, worker, text, lost):
                if text:
                    self._accounts.note_error(worker, name, item, text)
                if lost and worker is not None and worker in self._links:
                    self._links[worker].meter.timed_out(lost)
            case r.NotableItem(function, item, call, seconds, error):
                note = self._accounts.note_failure if error else self._accounts.note_slow
                note(Example(function, item, call, seconds, error))
            case r.OpenDebugger(why):
                return self._debugging.open(peer, why, self._links[peer.id].meter.readings.sample())
            case r.Prompt(text):
                return self._debugging.prompt(peer, text)
            case r.CloseDebugger(last_text, has_quit):
                self._debugging.close(peer, last_text, has_quit=has_quit)
        return None

    def close(self) -> None:
        self._driver.tell(r.LastUsage(self._usage()))

    async def _stacks(self, ids: list[int]) -> list[Stack]:
        if DRIVER_ID in ids:
            raise ValueError("Id 1 is the driver, which is no worker.")
        records = {worker: self._membership.record_of(worker).info for worker in ids if worker not in self._links}
        links = [self._links[worker] for worker in sorted(set(ids) or self._links) if worker not in records]
        gone = [
            Stack(WorkerView(worker, host, job, state, None, None, None, None, 0, None), (), False)
            for worker, host, _, job, state, *_ in records.values()
        ]
        return [*await looking.stacks(links, self._debugging), *gone]

    async def _overview(self, target: Target) -> Overview:
        def chosen() -> list[WorkerLink]:
            return [link for _, link in sorted(self._links.items()) if link.worker.queue.is_set_up_with(target)]

        if isinstance(target, str) and not groups_of(self._groups, target):
            raise WorkersError("That group is closed.")
        await looking.sample_with_rates(chosen())
        queued, waits = self._queued()
        return Overview(
            time.monotonic() - self._accounts.began,
            queued,
            list(job_views(self._groups, self._links)),
            [looking.view_of(link, self._debugging) for link in chosen()],
            self._maps.views(),
            self._accounts.errors(),
            waits,
        )

    async def _fresh_usage(self) -> Usage:
        await looking.sample(list(self._links.values()))
        return self._usage()

    def _usage(self) -> Usage:
        accounts, meters = self._accounts, [link.meter for link in self._links.values()]
        for meter in meters:
            meter.book()
        lanes = [meter.lane() for meter in meters]
        functions = {name: totals.usage() for name, totals in accounts.functions.items()}
        for running in (bar for lane in lanes for bar in lane.bars):
            one = functions.get(running.name) or FunctionTotals(running.name).usage()
            functions[running.name] = one._replace(runs=one.runs + 1, seconds=one.seconds + running.seconds)
        return Usage(
            time.monotonic() - accounts.began,
            [one.usage([meter.usage() for meter in meters if meter.source is one]) for one in self._sources.values()],
            list(functions.values()),
            accounts.timeline.lanes(lanes),
            sorted(accounts.failures.values(), key=lambda one: -one.total),
            accounts.slowest,
        )
