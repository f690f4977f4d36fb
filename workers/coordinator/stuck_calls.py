"""Calls that cannot go on: cycles of waits, and work that only waits for a script."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from workers.coordinator.channels import Channel
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.waits import ForCalls, ForChannel, Wait, Waiter, Waits, behind, cycles
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.watching import looking
from workers.errors import WorkerLost, WorkersError
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Call, CallState, Target
from workers.protocol.relaying import RelayedCall

# Ending one wait in each cycle of waits, with an error that names the cycle.

_CHECK_INTERVAL = 0.2


class Deadlocks:
    def __init__(
        self, io: IoLoop, placement: Placement, waits: Waits, links: Mapping[int, WorkerLink], driver: Peer
    ) -> None:
        self._io, self._placement, self._waits, self._links, self._driver = io, placement, waits, links, driver
        self._checking: asyncio.Task[None] | None = None

    def note(self, waiter: Waiter, wait: Wait | None) -> None:
        self._waits.note(waiter, wait)
        if wait is not None and (self._checking is None or self._checking.done()):
            self._checking = self._io.spawn(self._keep_checking())

    @contextlib.contextmanager
    def waiting(self, waiter: Waiter | None, wait: Wait | None) -> Iterator[None]:
        if waiter is not None and wait is not None:
            self.note(waiter, wait)
        try:
            yield
        finally:
            if waiter is not None and self._waits.of.get(waiter) is wait:
                self.note(waiter, None)

    def users_of(self, channel: Channel) -> Collection[int] | None:
        placement = self._placement
        users = {worker for worker, link in self._links.items() if channel in link.references}
        for calls in (*placement.pools.values(), *(queue.own for queue in placement.workers.values())):
            for call in (call for call in calls if channel in call.spec.refs):
                if self._waits.may_get_workers(call):
                    return None
                users.update(queue.id for queue in placement.members(call.spec.target))
        return None if channel.is_inside_another else users

    async def _keep_checking(self) -> None:
        """End cycles of waits. A cycle must show twice running, as an answer that ends a wait may be on its way."""
        suspects: list[list[Wait]] = []
        while self._waits.of:
            await asyncio.sleep(_CHECK_INTERVAL)
            stuck, earlier, suspects = self._waits.stuck(), suspects, []
            if any(map(self._has_an_answer_under_way, stuck)):
                continue
            for cycle, waits in [
                (cycle, [self._waits.of[one] for one in behind(cycle, stuck)]) for cycle in cycles(stuck)
            ]:
                if await self._nobody_else_can_help(waits, stuck) and all(
                    wait in self._waits.of.values() for wait in waits
                ):
                    self._end(cycle, waits) if waits in earlier else suspects.append(waits)

    def _has_an_answer_under_way(self, waiter: Waiter) -> bool:
        """Whether an answer of this waiter's is on its way, which may set another free."""
        link = self._links.get(waiter) if isinstance(waiter, int) else None
        return link is not None and link.has_an_answer_under_way

    async def _nobody_else_can_help(self, waits: list[Wait], stuck: Collection[Waiter]) -> bool:
        """Whether nobody else can end these waits. A thread of a channel's holder may, or the driver if it wakes."""
        if not (channels := [wait for wait in waits if isinstance(wait, ForChannel)]):
            return True
        question = requests.MayUse([wait.key for wait in channels])
        holders = [self._links[user].peer for wait in channels for user in wait.users() or ()]
        try:
            holds, is_alone, is_blocked = await self._driver.ask(question)
            # A lone wait holds up nobody else, unless it is all that the driver waits for.
            if (holds or len(waits) == 1) and not (
                is_alone and is_blocked and self._waits.no_worker_can_progress(stuck)
            ):
                return False
            async with asyncio.timeout(1):  # one that holds the GIL is not blocked
                answers = [await peer.ask(question) for peer in holders]
            return all(is_alone for _, is_alone, _ in answers)
        except Exception:
            return False

    def _end(self, cycle: list[Waiter], waits: list[Wait]) -> None:
        names = " -> ".join(str(waiter if isinstance(waiter, int) else DRIVER_ID) for waiter in [*cycle, cycle[0]])
        awaited = (call for wait in waits[: len(cycle)] if isinstance(wait, ForCalls) for call in wait.calls)
        text = f"Deadlock: a cycle of waits, {names}."
        if queued := [call for call in awaited if call.state is CallState.QUEUED]:
            error = WorkersError(f"{text} A worker runs one call at a time.")
            self._placement.withdraw(max(queued, key=lambda call: call.order), error)
        elif channels := [wait for wait in waits if isinstance(wait, ForChannel)]:
            channels[0].fail(WorkersError(f"{text} Nobody who holds this channel is free to use it."))


# Whether unfinished calls can get any further if no script uses a channel, makes a call or attaches.

_SETTLED_AFTER = 0.5
"""Seconds after which a wait for a channel counts. A shorter one may be only the gap between two items."""
_ANSWERS_WITHIN = 1.0


class _ChannelWait(NamedTuple):
    channel: Channel
    since: float


class ProgressCheck:
    def __init__(
        self, placement: Placement, waits: Waits, links: Mapping[int, WorkerLink], driver: Peer, deadlocks: Deadlocks
    ) -> None:
        self._placement, self._waits, self._links, self._driver = placement, waits, links, driver
        self._deadlocks = deadlocks
        self._channel_waits: dict[Waiter | None, list[_ChannelWait]] = {}
        """The waits for a channel without a timeout, on any thread."""

    @contextlib.contextmanager
    def waiting_for(self, channel: Channel, waiter: Waiter | None) -> Iterator[None]:
        (waits := self._channel_waits.setdefault(waiter, [])).append(wait := _ChannelWait(channel, time.monotonic()))
        try:
            yield
        finally:
            waits.remove(wait)
            if not waits:
                del self._channel_waits[waiter]

    async def of_background(
        self, script: Peer, own: list[tuple[Any, Target]], group: str | None, waiting: Iterable[Call]
    ) -> bool | None:
        """The answer to `CanProgress`. `waiting` are calls that are known to wait."""
        found = [(script.call(key), target) for key, target in own]
        for runner in [link.peer for link in self._links.values() if link.peer.background_calls]:
            try:
                async with asyncio.timeout(_ANSWERS_WITHIN):
                    nested = [(runner.call(key), target) for key, target in await runner.ask(requests.ListBackground())]
            except (TimeoutError, WorkerLost):
                return True
            found += [one for one in nested if script.as_caller in (None, one[0] and one[0].caller)]
        calls = [call for call, target in found if group is None or self._waits.may_need(group, target)]
        if not calls:
            return None
        # One that has not come here runs in its caller's process, which knows best how it is getting on.
        return await self.is_possible((call for call in calls if call and _has_come(call)), set(waiting))

    async def is_possible(self, calls: Iterable[Call], waiting: Collection[Call] = ()) -> bool:
        """Whether any of these calls can get further.

        False if each has ended, or only waits for a channel or for an absent script, directly or not.
        A call waits indirectly if it needs another call that only waits, or is queued behind one. In doubt the answer
        is True, so ask again later.
        """
        unfinished = [call for call in calls if call.state is not CallState.ENDED]
        if (blocked := self._blocked_workers(unfinished, waiting)) is None:
            return True
        are_still = await asyncio.gather(*(self._is_still(self._links[worker]) for worker in blocked))
        return not all(are_still) or self._blocked_workers(unfinished, waiting) != blocked

    def _blocked_workers(self, calls: Iterable[Call], waiting: Collection[Call]) -> set[int] | None:
        """The workers that these calls depend on, if all of them wait. Otherwise None."""
        held_up = {*self._driver.waiting_for_a_script(), *waiting}
        # Many queued calls have the same few workers in their way.
        distinct = {call.spec.target if call.state is CallState.QUEUED else call: call for call in calls}
        found = dict.fromkeys(waiter for call in distinct.values() for waiter in self._waits.in_the_way_of(call))
        for waiter in (pending := list(found)):
            if waiter is None:
                return None
            for other in () if waiter in held_up else self._needed_by(waiter):
                if other not in found:
                    found[other] = None
                    pending.append(other)
        return {waiter for waiter in found if isinstance(waiter, int)}

    def _needed_by(self, waiter: Waiter) -> Iterator[Waiter | None]:
        """The waiters that this one waits for. None stands for something that is getting on."""
        if isinstance(waiter, int):
            running = self._links[waiter].worker.queue.running if waiter in self._links else None
            if running is None or running.spec.timeout:
                yield None
        placement, channel_waits = self._placement, self._channel_waits.get(waiter, ())
        if isinstance(wait := self._waits.of.get(waiter), ForCalls):
            unfinished = [call for call in wait.calls if call.state is not CallState.ENDED]
            if not unfinished or (len(unfinished) < len(wait.calls) and not wait.needs_all):
                yield None
            for call in unfinished:
                yield from self._waits.in_the_way_of(call)
        elif not channel_waits:
            yield None
        for channel, since in channel_waits:
            if time.monotonic() < since + _SETTLED_AFTER:
                yield None
            users = self._deadlocks.users_of(channel)
            yield from (one for one in (self._links if users is None else users) if one not in placement.idle)
            # With None, a call that uses it may be about to get a new worker.
            for calls in placement.pools.values() if users is None else ():
                yield from self._waits.in_the_way_of(next(iter(calls)))

    async def _is_still(self, link: WorkerLink) -> bool:
        """Whether the worker's main thread is blocked, and no other thread of its runner computes."""
        try:
            async with asyncio.timeout(_ANSWERS_WITHIN):  # a runner that holds the GIL is not blocked
                _, has_one_thread, is_blocked = await link.peer.ask(requests.MayUse([]))
        except (TimeoutError, WorkerLost):
            return False
        worker = link.worker.id
        if not (is_blocked or worker in self._waits.of or worker in self._driver.waiting_for_a_script()):
            return False
        if not has_one_thread:
            await looking.sample_with_rates([link])
        return bool(has_one_thread or link.meter.readings.asleep_for(link.meter.since))


def _has_come(call: Call) -> bool:
    """Whether the call has reached the coordinator. A script in this process can name one that it never sent."""
    return call.state is not CallState.NEW or isinstance(call, RelayedCall)
