"""Ending one wait in each cycle of waits, with an error that names the cycle."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Mapping

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.core.waits import ForCalls, ForChannel, Wait, Waiter, Waits, behind, cycles
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.values import Channel
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, CallState

_CHECK_INTERVAL = 0.2


class Deadlocks:
    def __init__(self, io: IoLoop, core: ClusterCore, links: Mapping[int, WorkerLink], driver: Peer) -> None:
        self._io, self._core, self._links, self._driver = io, core, links, driver
        self.waits = Waits(core)
        self._checking: asyncio.Task[None] | None = None
        core.gangs.is_blocked = self._is_blocked

    def _is_blocked(self, worker: int) -> bool:
        return worker in self.waits.of or (worker in self._links and bool(self._links[worker].peer.calls))

    def note(self, waiter: Waiter, wait: Wait | None) -> None:
        if wait is None:
            self.waits.of.pop(waiter, None)
            return
        self.waits.of[waiter] = wait
        if self._checking is None or self._checking.done():
            self._checking = self._io.spawn(self._keep_checking())

    @contextlib.contextmanager
    def waiting(self, waiter: Waiter | None, wait: Wait | None) -> Iterator[None]:
        if waiter is not None and wait is not None:
            self.note(waiter, wait)
        try:
            yield
        finally:
            if waiter is not None and self.waits.of.get(waiter) is wait:
                self.note(waiter, None)

    def users_of(self, channel: Channel) -> Collection[int] | None:
        placement = self._core.placement
        users = {worker for worker, link in self._links.items() if channel in link.references}
        for calls in (*placement.pools.values(), *(queue.own for queue in placement.workers.values())):
            for call in (call for call in calls if channel in call.spec.refs):
                if self.waits.may_get_workers(call):
                    return None
                users.update(queue.id for queue in placement.members(call.spec.target))
        return None if channel.is_inside_another else users

    async def _keep_checking(self) -> None:
        """A cycle must show twice running, since an answer that ends one of its waits may be on its way."""
        suspects: list[list[Wait]] = []
        while self.waits.of:
            await asyncio.sleep(_CHECK_INTERVAL)
            stuck, earlier, suspects = self.waits.stuck(), suspects, []
            for cycle, waits in [
                (cycle, [self.waits.of[one] for one in behind(cycle, stuck)]) for cycle in cycles(stuck)
            ]:
                if await self._nobody_else_can_help(waits, stuck) and all(
                    wait in self.waits.of.values() for wait in waits
                ):
                    self._end(cycle, waits) if waits in earlier else suspects.append(waits)

    async def _nobody_else_can_help(self, waits: list[Wait], stuck: Collection[Waiter]) -> bool:
        """Another thread may yet use a channel, in any process that holds it. So may the driver, if it can wake."""
        if not (channels := [wait for wait in waits if isinstance(wait, ForChannel)]):
            return True
        question = requests.MayUse([wait.key for wait in channels])
        holders = [self._links[user].peer for wait in channels for user in wait.users() or ()]
        try:
            holds, is_alone, is_blocked = await self._driver.ask(question)
            # A lone wait holds up nobody else, unless it is all that the driver waits for.
            if (holds or len(waits) == 1) and not (is_alone and is_blocked and self._no_worker_can_progress(stuck)):
                return False
            async with asyncio.timeout(1):  # one that holds the GIL is not blocked
                answers = [await peer.ask(question) for peer in holders]
            return all(is_alone for _, is_alone, _ in answers)
        except Exception:
            return False

    def _no_worker_can_progress(self, stuck: Collection[Waiter]) -> bool:
        placement = self._core.placement
        queued = [next(iter(calls)) for calls in placement.pools.values()]
        working = [queue for queue in placement.workers.values() if queue.id not in placement.idle]
        unbounded = (queue.id in stuck and queue.running and not queue.running.spec.timeout for queue in working)
        return all(unbounded) and not any(map(self.waits.may_get_workers, queued))

    def _end(self, cycle: list[Waiter], waits: list[Wait]) -> None:
        names = " -> ".join(str(waiter if isinstance(waiter, int) else DRIVER_ID) for waiter in [*cycle, cycle[0]])
        awaited = (call for wait in waits[: len(cycle)] if isinstance(wait, ForCalls) for call in wait.calls)
        text = f"Deadlock: a cycle of waits, {names}."
        if queued := [call for call in awaited if call.state is CallState.QUEUED]:
            error = WorkersError(f"{text} A worker runs one call at a time.")
            self._core.placement.withdraw(max(queued, key=lambda call: call.order), error)
        elif channels := [wait for wait in waits if isinstance(wait, ForChannel)]:
            channels[0].fail(WorkersError(f"{text} Nobody who holds this channel is free to use it."))
