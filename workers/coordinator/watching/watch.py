"""What clients may ask of the coordinator about what the cluster does and has used. Runs on the loop."""

import time
from collections.abc import Mapping
from typing import Any

from managers.base import ClusterManager
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.workers import Worker
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.metering.accounts import Accounts
from workers.coordinator.metering.meter import Meter
from workers.coordinator.metering.sources import Source, asked_of
from workers.coordinator.peers import Peer
from workers.coordinator.watching import looking, overview
from workers.coordinator.watching.debugging import Debugging
from workers.coordinator.watching.stalls import Stalls
from workers.errors import WorkersError
from workers.observe.stacks import error_text
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID, Target
from workers.protocol.usage import Asked, Usage
from workers.protocol.views import Overview, Stack, WorkerView

_MOST_MANAGERS = 100
_OTHERS = Asked("other managers", (), False, None)


class Watch:
    REQUESTS = frozenset(
        {
            r.ShowStacks,
            r.ShowOverview,
            r.ShowUsage,
            r.MapProgress,
            r.ItemFailed,
            r.OpenDebugger,
            r.Prompt,
            r.CloseDebugger,
        }
    )

    def __init__(self, io: IoLoop, core: ClusterCore, links: Mapping[int, WorkerLink], driver: Peer) -> None:
        self._core, self._links, self._driver = core, links, driver
        self.debugging = Debugging(driver)
        core.gangs.is_debugged = lambda worker: worker in links and self.debugging.involves(links[worker].peer)
        stalls = Stalls(io, links, driver, self.debugging)
        self._accounts: Accounts = Accounts(lambda: stalls.watch(self._accounts))
        self._maps = overview.Maps()
        self._sources: dict[Asked, Source] = {}
        self._resting: set[Meter] = set()

    def meter_for(self, worker: Worker, manager: ClusterManager) -> Meter:
        asked = asked_of(manager)
        if asked not in self._sources and len(self._sources) >= _MOST_MANAGERS:
            asked = _OTHERS
        source = self._sources.setdefault(asked, Source(asked))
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
                if request.unrun and self._core.has_had_workers:
                    self._accounts.function(request.name).runs -= request.unrun
            case r.ItemFailed(name, item, worker, text):
                self._accounts.function(name).failures += 1
                if text:
                    self._accounts.note_error(worker, name, item, text)
            case r.OpenDebugger(why):
                return self.debugging.open(peer, why, self._links[peer.id].meter.readings.sample())
            case r.Prompt(text):
                return self.debugging.prompt(peer, text)
            case r.CloseDebugger(last_text, has_quit):
                self.debugging.close(peer, last_text, has_quit=has_quit)
        return None

    def close(self) -> None:
        self._driver.tell(r.LastUsage(self._usage()))

    async def _stacks(self, ids: list[int]) -> list[Stack]:
        if DRIVER_ID in ids:
            raise ValueError("Id 1 is the driver, which is no worker.")
        records = {worker: self._core.record_of(worker).info for worker in ids if worker not in self._links}
        links = [self._links[worker] for worker in sorted(set(ids) or self._links) if worker not in records]
        gone = [
            Stack(WorkerView(worker, host, job, state, None, None, None, None, 0, None), (), False)
            for worker, host, _, job, state, *_ in records.values()
        ]
        return [*await looking.stacks(links, self.debugging), *gone]

    async def _overview(self, target: Target) -> Overview:
        def chosen() -> list[WorkerLink]:
            return [link for _, link in sorted(self._links.items()) if link.worker.queue.is_set_up_with(target)]

        if isinstance(target, str) and not self._core.groups_of(target):
            raise WorkersError("That group is closed.")
        await looking.sample_with_rates(chosen())
        return Overview(
            time.monotonic() - self._accounts.began,
            overview.queued_calls(self._core),
            list(overview.jobs(self._core, self._links)),
            [looking.view_of(link, self.debugging) for link in chosen()],
            self._maps.views(),
            self._accounts.errors(),
        )

    async def _fresh_usage(self) -> Usage:
        await looking.sample(list(self._links.values()))
        return self._usage()

    def _usage(self) -> Usage:
        accounts, meters = self._accounts, [link.meter for link in self._links.values()]
        for meter in meters:
            meter.book()
        return Usage(
            time.monotonic() - accounts.began,
            [one.usage([meter.usage() for meter in meters if meter.source is one]) for one in self._sources.values()],
            [totals.usage() for totals in accounts.functions.values()],
            accounts.timeline.lanes([meter.lane() for meter in meters]),
            list(map(error_text, accounts.errors())),
        )
