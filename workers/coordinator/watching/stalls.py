"""Saying, once, that a map or a call has stalled. Work that is merely long and even stays quiet."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping

from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import IoLoop
from workers.coordinator.metering.accounts import Accounts, Pace, Work
from workers.coordinator.peers import Peer
from workers.coordinator.watching import looking
from workers.coordinator.watching.looking import Debugging
from workers.observe.stacks import brief_stacks
from workers.observe.text import counted, duration
from workers.protocol import requests

_INTERVAL = 2.0
_SHORTEST_STALL = 10.0
_TIMES_THE_MEAN, _TIMES_THE_LONGEST = 10, 3
_LONGEST_SLEEP = 300.0
"""Seconds without CPU use after which a call has stalled, if there is nothing to compare it to."""
_REMEMBERED = 256


class Stalls:
    def __init__(self, io: IoLoop, links: Mapping[int, WorkerLink], driver: Peer, debugging: Debugging) -> None:
        self._io, self._links, self._driver, self._debugging = io, links, driver, debugging
        self._told: deque[Work] = deque(maxlen=_REMEMBERED)

    def watch(self, accounts: Accounts) -> None:
        """Look for stalls for as long as there is work."""
        accounts.is_watched = True
        self._io.spawn(self._watch(accounts))

    async def _watch(self, accounts: Accounts) -> None:
        try:
            while accounts.busy:
                await asyncio.sleep(_INTERVAL)
                for work, links in self._long_running().items():
                    await self._judge(work, links, accounts)
        finally:
            accounts.is_watched = False

    def _long_running(self) -> dict[Work, list[WorkerLink]]:
        found: dict[Work, list[WorkerLink]] = {}
        for link in self._links.values():
            link.meter.book()
            call = link.worker.queue.running
            # One that waits for calls of its own is not where the trouble is.
            if call is not None and call.spec.name and not link.peer.calls and _for(link) > _SHORTEST_STALL:
                work = call.spec.name, call.spec.items[0] if call.spec.items else 0
                if work not in self._told and not self._debugging.has_held_up(link.peer, link.meter.since):
                    found.setdefault(work, []).append(link)
        return found

    async def _judge(self, work: Work, links: list[WorkerLink], accounts: Accounts) -> None:
        pace = accounts.pace(work)
        # A few quick ones among many long ones are the exception, and say nothing about the rest.
        if pace.runs >= len(links) and (slow := await self._longer_than(_limit(pace), links)):
            kind = "item" if work[1] else "call"
            why = f"{counted(pace.runs, f'finished {kind}')} took {duration(pace.seconds / pace.runs)} each"
        elif (slow := [link for link in links if _is_asleep(link)]) and (work[1] or await self._is_waited_for()):
            why = f"no CPU was used for {duration(_LONGEST_SLEEP)}"
        else:
            return
        stacks = await looking.stacks(slow, self._debugging)
        if stuck := [stack for stack in stacks if (stack.worker.seconds or 0) > _SHORTEST_STALL]:
            self._told.append(work)
            subject = f"the map of {work[0]}" if work[1] else work[0]
            self._driver.tell(
                requests.Notice(f"{subject} may have stalled: {why}. Still running:\n{brief_stacks(stuck)}")
            )

    async def _longer_than(self, limit: float, links: list[WorkerLink]) -> list[WorkerLink]:
        """The workers whose item has run past the limit. Only a supervisor knows if a long batch is at one item."""
        links = [link for link in links if _for(link) > limit and link.meter.readings.item_age > limit]
        await looking.sample(links)
        return [link for link in links if link.worker.queue.sent and link.meter.readings.item_age > limit]

    async def _is_waited_for(self) -> bool:
        """Whether the script is blocked. If not, a call that serves a channel may sleep for days, and nobody minds."""
        return bool((await self._driver.ask(requests.MayUse([])))[2])


def _for(link: WorkerLink) -> float:
    return time.monotonic() - link.meter.since


def _is_asleep(link: WorkerLink) -> bool:
    readings = link.meter.readings
    return min(readings.asleep_for(link.meter.since), readings.last.seconds) > _LONGEST_SLEEP


def _limit(pace: Pace) -> float:
    return max(_SHORTEST_STALL, _TIMES_THE_MEAN * pace.seconds / pace.runs, _TIMES_THE_LONGEST * pace.longest)
