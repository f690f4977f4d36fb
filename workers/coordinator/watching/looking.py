"""Looking into workers: their stacks, and the debugger's turns at the terminal."""

import asyncio
import time
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from workers.coordinator.core.workers import WorkerState
from workers.coordinator.links import WorkerLink
from workers.coordinator.loop import Changes
from workers.coordinator.metering.meter import SHORTEST_SPAN, item_of
from workers.coordinator.peers import Peer
from workers.observe.stacks import call_text
from workers.protocol import requests
from workers.protocol.calls import Call
from workers.protocol.views import Sample, Stack, WorkerView

# The driver's terminal, lent to one worker's debugger at a time.

_PAUSE = 0.3
"""Seconds between two turns. A map that has just failed stops its other items, which spares the user their prompts."""


class Debugging:
    def __init__(self, driver: Peer) -> None:
        self._driver = driver
        self._holder: Peer | None = None
        self._waiting: list[Peer] = []
        self._changes = Changes()
        self._left_at: weakref.WeakKeyDictionary[Peer, float] = weakref.WeakKeyDictionary()
        self._last_turn_ended = 0.0

    def involves(self, peer: Peer) -> bool:
        return peer is self._holder or peer in self._waiting

    def has_held_up(self, peer: Peer, since: float) -> bool:
        return self.involves(peer) or self._left_at.get(peer, 0.0) > since

    async def open(self, peer: Peer, why: str, sample: asyncio.Future[Any]) -> bool:
        """Wait for the terminal, and return whether the runner got it. `sample` will say which item it is at."""
        if peer is self._holder:  # it has stepped onto another breakpoint
            return True
        self._waiting.append(peer)
        try:
            position = Sample(*await asyncio.shield(sample))
            await self._changes.until(
                lambda: peer not in self._waiting or (not self._holder and self._waiting[0] is peer)
            )
            await asyncio.sleep(self._last_turn_ended + _PAUSE - time.monotonic())
            if peer not in self._waiting:
                return False
            self._holder = peer
            assert peer.worker is not None
            call = peer.worker.queue.sent.get(position.ticket)
            what = call_text(call.spec.name, item_of(call.spec, position.item)) if call else "a thread"
            if not await self._driver.ask_for(peer, requests.OpenDebugger(f"{what} on worker {peer.id} {why}")):
                self._holder = None
            return peer is self._holder
        except BaseException:
            self.close(peer, "", has_quit=False)
            raise
        finally:
            if peer in self._waiting:
                self._waiting.remove(peer)
            self._changes.announce()

    def prompt(self, peer: Peer, text: str) -> asyncio.Future[Any] | None:
        return self._driver.ask_for(peer, requests.Prompt(text)) if peer is self._holder else None

    def close(self, peer: Peer, last_text: str, *, has_quit: bool) -> None:
        """End the runner's turn. A user who quits does not want the prompts of the waiting runners either."""
        if peer is self._holder:
            self._holder = None
            self._last_turn_ended = self._left_at[peer] = time.monotonic()
            self._driver.tell(requests.CloseDebugger(last_text, has_quit))
            if has_quit:
                self._waiting.clear()
            self._changes.announce()

    def runner_went(self, peer: Peer) -> None:
        self.close(peer, "", has_quit=False)


# Asking workers what they are doing. One that does not answer delays nobody for long.

_FOR_A_RUNNER, _FOR_A_SUPERVISOR = 0.5, 1.0
_RECENT = 5.0


async def sample(links: Collection[WorkerLink]) -> None:
    await _wait([link.meter.readings.sample() for link in links], _FOR_A_SUPERVISOR)


async def sample_with_rates(links: Collection[WorkerLink]) -> None:
    """Sample the workers, with a recent rate of CPU use. That takes two samples, unless somebody has just looked."""
    await sample(links)
    if stale := [link for link in links if not 0 < link.meter.readings.rate_span < _RECENT and _has_answered(link)]:
        await asyncio.sleep(2 * SHORTEST_SPAN)
        await sample(stale)


async def stacks(links: Collection[WorkerLink], debugging: Debugging) -> list[Stack]:
    busy = [link for link in links if link.worker.queue.sent]
    samples = [link.meter.readings.sample() for link in links]
    told = {link: link.peer.ask(requests.GiveStack()) for link in busy}
    await _wait(told.values(), _FOR_A_RUNNER)
    dumped = {link: link.meter.readings.dump() for link in busy if not told[link].done()}
    await _wait([*samples, *dumped.values()], _FOR_A_SUPERVISOR)
    found = []
    for link in links:
        answers = [one for one in (told.get(link), dumped.get(link)) if one is not None and one.done()]
        frames = next((tuple(answer.result()) for answer in answers if not answer.exception()), ())
        view = view_of(link, debugging)
        holds_gil = link in told and told[link].cancel() and view.state == "busy"
        found.append(Stack(view, frames if view.function else (), holds_gil))
    return found


def running_call(link: WorkerLink) -> Call | None:
    queue = link.worker.queue
    return queue.sent.get(link.meter.readings.last.ticket) or queue.running


def view_of(link: WorkerLink, debugging: Debugging) -> WorkerView:
    """The worker's view, as of its last sample."""
    worker, readings, now = link.worker, link.meter.readings, time.monotonic()
    last, call, state = readings.last, running_call(link), worker.state.value
    if not _has_answered(link):
        state = "silent"
    elif debugging.involves(link.peer):
        state = "debugging"
    elif worker.state is WorkerState.READY:
        state = "idle" if call is None else "busy"
    function = item = seconds = None
    if call is not None:
        has_begun = call.ticket == last.ticket
        function, item = call.spec.name or "(set-up)", item_of(call.spec, last.item if has_begun else 0)
        seconds = last.seconds + now - readings.last_at if has_begun else now - link.meter.since
    if (first := worker.queue.held_by) is not None and first.running is not None:
        state, function, item = (
            "held" if state == "idle" else state,
            first.running.spec.name,
            item_of(first.running.spec, 0),
        )
    usage = readings.cpu_rate, last.cpus, last.memory or None, first.id if first else None
    return WorkerView(worker.id, worker.host, worker.allocation.launch.job_id, state, function, item, seconds, *usage)


def _has_answered(link: WorkerLink) -> bool:
    return link.meter.readings.unanswered_for < _FOR_A_SUPERVISOR


async def _wait(answers: Iterable[asyncio.Future[Any]], seconds: float) -> None:
    if answers := list(answers):
        await asyncio.wait(answers, timeout=seconds)
