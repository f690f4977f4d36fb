"""What clients may ask of the coordinator about workers and groups. Runs on the loop."""

import asyncio
from collections.abc import Mapping
from typing import Any

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.groups import Bounds, Group, groups_of
from workers.coordinator.core.membership import Membership
from workers.coordinator.core.packing import Packing
from workers.coordinator.core.placement import Placement
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import Changes
from workers.coordinator.peers import Peer
from workers.errors import LaunchError
from workers.protocol import messages
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID
from workers.protocol.needs import Need


class Roster:
    """Answers the requests about workers."""

    REQUESTS: tuple[type, ...] = (r.Capacity, r.Members, r.Breadth, r.CheckNeeds, r.Describe, r.LastOutput, r.RouteOf)
    REQUESTS += (r.InterruptWorkers, r.Preempt, r.Hurry, r.RemoveWorkers)

    def __init__(
        self,
        groups: Mapping[str, Group],
        placement: Placement,
        membership: Membership,
        packing: Packing,
        links: Mapping[int, WorkerLink],
        changes: Changes,
        driver: Peer,
    ) -> None:
        self._groups, self._placement, self._membership, self._packing = groups, placement, membership, packing
        self._links, self._changes, self._driver = links, changes, driver

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        membership = self._membership
        match request:
            case r.Capacity(target):
                return self._placement.capacity(target)
            case r.Members(target):
                return membership.serving(target)
            case r.Breadth(frozenset() as target):
                return len(membership.serving(target))
            case r.Breadth(target):
                return sum(one.bounds.maximum if one.bounds else one.size for one in groups_of(self._groups, target))
            case r.CheckNeeds(target, needs):
                return [str(self._packing.why_never(target, Need(*need)) or "") for need in needs]
            case r.Describe(worker):
                return self._driver.ask_for(peer, request) if worker == DRIVER_ID else membership.record_of(worker).info
            case r.LastOutput(worker):
                return "" if worker == DRIVER_ID else membership.record_of(worker).tail.text()
            case r.RouteOf(worker):
                return self._links[worker].route
            case r.InterruptWorkers(workers):
                membership.interrupt_workers(workers or list(self._links), peer.worker)
            case r.Preempt(name, workers, grace):
                return self._preempt(self._groups[name], workers, grace)
            case r.Hurry(name):
                membership.hurry(name)
            case r.RemoveWorkers(workers):
                return self._remove(workers)
        return None

    async def _preempt(self, group: Group, ids: list[int], grace: float) -> None:
        if strangers := set(ids) - group.workers.keys():
            raise ValueError(f"Not in this group: {sorted(strangers)}")
        warned = [group.workers[worker_id] for worker_id in ids or self._membership.serving(group.name)]
        for worker in warned:
            worker.line.command(messages.PREEMPT, grace, "it was preempted, as a rehearsal")
        await self._changes.until(lambda: not any(worker.takes_work for worker in warned))

    async def _remove(self, ids: list[int]) -> None:
        workers, present = self._membership.remove(ids), self._membership.workers
        await self._changes.until(lambda: not any(one.id in present or one.order.is_cancelling for one in workers))


class GroupRequests:
    """Answers the requests that open, start, resize and close groups."""

    REQUESTS = (r.OpenGroup, r.StartGroup, r.AwaitWorkers, r.Scale, r.Adapt, r.CloseGroup, r.ReleaseGroup)

    def __init__(self, core: ClusterCore, changes: Changes, driver: Peer) -> None:
        self._core, self._changes, self._driver = core, changes, driver

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        core = self._core
        match request:
            case r.OpenGroup(manager, connect_timeout, title, digest):
                return core.find_or_open_group(self._driver.open_manager(manager), connect_timeout, title, digest)
            case r.StartGroup(name, min_workers, timeout):
                return self._start(core.group_named(name), min_workers, timeout)
            case r.AwaitWorkers(name, wanted, timeout):
                return self._await(core.group_named(name), wanted, timeout)
            case r.Scale(name, size):
                core.resize(core.group_named(name), size)
            case r.Adapt(name, minimum, maximum, idle):
                core.resize(core.group_named(name), Bounds(minimum, maximum, idle))
            case r.CloseGroup(name):
                core.close_group(group := core.group_named(name), "its group was closed")
                return self._changes.until(lambda: group.is_empty)
            case r.ReleaseGroup(name):
                core.release_group(name)
        return None

    async def _start(self, group: Group, min_workers: int | None, timeout: float | None) -> None:
        if group.established:
            await self._await(group, min_workers, timeout)
            return
        self._core.start_group(group)
        try:
            await self._first_wait(group, min_workers, timeout)
        except asyncio.CancelledError:  # in a named cluster it goes on, with nobody to raise a failure to
            if self._core.generation:
                self._core.establish(group)
            raise

    async def _first_wait(self, group: Group, min_workers: int | None, timeout: float | None) -> None:
        # Even when no worker is waited for, a submission that is refused should raise here.
        await self._changes.until(lambda: all(order.is_submitted for order in group.orders), timeout)
        if group.error is not None and not group.size:
            raise group.error
        await self._await(group, min_workers, timeout)
        if min_workers is None and not group.at_work and not group.manager.open_ended:
            raise LaunchError(f"The workers of {group.manager!r} were lost as they joined.")
        self._core.establish(group)
        if group.error is not None:  # enough workers came for add_workers to return, but not all
            self._driver.tell(r.Notice(str(group.error)))

    async def _await(self, group: Group, count: int | None, timeout: float | None) -> None:
        earlier_error = group.error if group.established else None
        await self._changes.until(lambda: group.has(count) or group.cannot_reach(count, earlier_error), timeout)
        group.check_wait(count, earlier_error, timeout)
