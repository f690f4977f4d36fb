"""What clients may ask of the coordinator about workers and groups. Runs on the loop."""

import asyncio
from collections.abc import Mapping
from typing import Any

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.groups import Bounds, Group
from workers.coordinator.core.workers import WorkerState
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import Changes
from workers.coordinator.peers import Peer
from workers.errors import LaunchError, WorkersError
from workers.protocol import messages
from workers.protocol import requests as r
from workers.protocol.calls import DRIVER_ID, Target


class Roster:
    def __init__(self, core: ClusterCore, links: Mapping[int, WorkerLink], changes: Changes, driver: Peer) -> None:
        self._core, self._links, self._changes, self._driver = core, links, changes, driver

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it. NotImplemented for a request about something else."""
        core = self._core
        match request:
            case r.Capacity(target):
                return core.placement.capacity(target)
            case r.Members(target):
                return self._members(target)
            case r.Breadth(frozenset() as target):
                return len(self._members(target))
            case r.Breadth(target):
                return sum(group.bounds.maximum if group.bounds else group.size for group in core.groups_of(target))
            case r.Describe(worker):
                return self._driver.ask_for(peer, request) if worker == DRIVER_ID else core.record_of(worker).info
            case r.LastOutput(worker):
                return "" if worker == DRIVER_ID else core.record_of(worker).tail.text()
            case r.RouteOf(worker):
                return self._links[worker].route
            case r.InterruptWorkers(workers):
                self._interrupt(peer, workers)
            case r.OpenGroup(manager, connect_timeout, title, manager_digest):
                return self._open(self._driver.open_manager(manager), connect_timeout, title, manager_digest)
            case r.StartGroup(name, min_workers, timeout):
                return self._start(core.groups[name], min_workers, timeout)
            case r.AwaitWorkers(name, wanted, timeout):
                return self._await(core.groups[name], wanted, timeout)
            case r.Scale(name, size):
                core.scale(self._resizable(name), size)
            case r.Adapt(name, minimum, maximum, idle):
                core.adapt(self._resizable(name), Bounds(minimum, maximum, idle))
            case r.Preempt(name, workers, grace):
                return self._preempt(core.groups[name], workers, grace)
            case r.CloseGroup(name):
                core.close_group(group := core.groups[name], "its group was closed")
                return self._changes.until(lambda: group.is_empty)
            case r.Hurry(name):
                for one in core.membership.workers.values():
                    one.is_hurried |= name in (None, one.order.group)
            case r.ReleaseGroup(name):
                core.release_group(name)
            case r.RemoveWorkers(workers):
                return self._remove(workers)
            case _:
                return NotImplemented
        return None

    def _members(self, target: Target) -> list[int]:
        workers = self._core.membership.workers.values()
        return [worker.id for worker in workers if worker.takes_work and worker.queue.serves(target)]

    def _interrupt(self, asker: Peer, ids: list[int]) -> None:
        for worker_id in set(ids) - {DRIVER_ID}:
            self._core.record_of(worker_id)
        for worker in filter(None, map(self._core.membership.workers.get, ids or list(self._links))):
            is_at_work = worker.state in (WorkerState.READY, WorkerState.DRAINING)
            if is_at_work and worker is not asker.worker and (call := worker.queue.running) is not None:
                self._core.interrupt(call)

    def _open(self, manager: Any, connect_timeout: float, title: str | None, manager_digest: bytes) -> tuple[str, bool]:
        if title is not None and (group := self._core.titled_group(title, manager_digest, manager)) is not None:
            return group.name, False
        group = self._core.open_group(manager, connect_timeout)
        group.title, group.manager_digest = title, manager_digest
        return group.name, True

    async def _start(self, group: Group, min_workers: int | None, timeout: float | None) -> None:
        if group.established:
            await self._await(group, min_workers, timeout)
            return
        if not group.is_started:
            group.is_started = True
            self._core.launching.order(group, None)
        try:
            await self._first_wait(group, min_workers, timeout)
        except asyncio.CancelledError:  # in a named cluster it goes on, with nobody to raise a failure to
            if self._core.generation:
                group.established = self._core.has_had_workers = True
            raise

    async def _first_wait(self, group: Group, min_workers: int | None, timeout: float | None) -> None:
        # Even when no worker is waited for, a submission that is refused should raise here.
        await self._changes.until(lambda: all(order.is_submitted for order in group.orders), timeout)
        if group.error is not None and not group.size:
            raise group.error
        await self._await(group, min_workers, timeout)
        if min_workers is None and not group.at_work and not group.manager.open_ended:
            raise LaunchError(f"The workers of {group.manager!r} were lost as they joined.")
        group.established = self._core.has_had_workers = True
        if group.error is not None:  # enough workers came for add_workers to return, but not all
            self._driver.tell(r.Notice(str(group.error)))

    async def _await(self, group: Group, count: int | None, timeout: float | None) -> None:
        earlier_error = group.error if group.established else None
        await self._changes.until(lambda: group.has(count) or group.cannot_reach(count, earlier_error), timeout)
        group.check_wait(count, earlier_error, timeout)

    def _resizable(self, name: str) -> Group:
        group = self._core.groups[name]
        if group.closed or group.manager.open_ended:
            raise WorkersError("This group is closed." if group.closed else "These workers are started by hand.")
        group.bounds = None
        return group

    async def _preempt(self, group: Group, ids: list[int], grace: float) -> None:
        if strangers := set(ids) - group.workers.keys():
            raise ValueError(f"Not in this group: {sorted(strangers)}")
        warned = [group.workers[worker_id] for worker_id in ids or self._members(group.name)]
        for worker in warned:
            worker.line.command(messages.PREEMPT, grace, "it was preempted, as a rehearsal")
        await self._changes.until(lambda: not any(worker.takes_work for worker in warned))

    async def _remove(self, ids: list[int]) -> None:
        present = self._core.membership.workers
        for worker_id in ids:
            if worker_id == DRIVER_ID:
                raise ValueError("Id 1 is the driver, which cannot be removed.")
            self._core.record_of(worker_id)
        workers = [present[worker_id] for worker_id in ids if worker_id in present]
        for worker in workers:
            self._core.membership.dismiss(worker, "remove_workers was called", at_once=True)
        await self._changes.until(lambda: not any(one.id in present or one.order.is_cancelling for one in workers))
