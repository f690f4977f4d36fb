"""Asking workers what they are doing. One that does not answer delays nobody for long."""

import asyncio
import time
from collections.abc import Collection, Iterable
from typing import Any

from workers.coordinator.core.workers import WorkerState
from workers.coordinator.links import WorkerLink
from workers.coordinator.metering.meter import item_of
from workers.coordinator.metering.readings import SHORTEST_SPAN
from workers.coordinator.watching.debugging import Debugging
from workers.protocol import requests
from workers.protocol.calls import Call
from workers.protocol.views import Stack, WorkerView

_FOR_A_RUNNER, _FOR_A_SUPERVISOR = 0.5, 1.0
_RECENT = 5.0


async def sample(links: Collection[WorkerLink]) -> None:
    await _wait([link.meter.readings.sample() for link in links], _FOR_A_SUPERVISOR)


async def sample_with_rates(links: Collection[WorkerLink]) -> None:
    """A recent rate of CPU use takes two samples, unless somebody has just looked."""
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
    """As of its last sample."""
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
    usage = readings.cpu_rate, last.cpus, last.memory or None
    return WorkerView(worker.id, worker.host, worker.allocation.launch.job_id, state, function, item, seconds, *usage)


def _has_answered(link: WorkerLink) -> bool:
    return link.meter.readings.unanswered_for < _FOR_A_SUPERVISOR


async def _wait(answers: Iterable[asyncio.Future[Any]], seconds: float) -> None:
    if answers := list(answers):
        await asyncio.wait(answers, timeout=seconds)
