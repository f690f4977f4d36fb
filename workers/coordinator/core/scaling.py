"""Keeping a group as large as its work."""

import asyncio
import itertools
import time

from workers.coordinator.core.groups import Fleet


async def adapt(fleet: Fleet, minimum: int, maximum: int, idle: float) -> None:
    """Grow with the backlog, and give back workers that have had no work for `idle` seconds."""
    unwanted_since = time.monotonic()
    while True:
        now = time.monotonic()
        staying = [worker for worker in fleet.workers.values() if worker.counts and worker.state != "starting"]
        wanted = max(minimum, min(maximum, sum(worker.busy for worker in staying) + _backlog(fleet, maximum)))
        if wanted >= fleet.size:
            unwanted_since = now
        if wanted > fleet.size or fleet.size > maximum:
            fleet.scale(wanted if wanted > fleet.size else maximum)
        elif wanted < fleet.size:
            rested = [worker for worker in staying if not worker.busy and now - worker.seat.idle_since >= idle]
            # Idle workers are no reason to give up a place in the queue before `idle` has passed for that too.
            if now - unwanted_since >= idle or not fleet.coming:
                fleet.shed(fleet.size - wanted, rested)
        await asyncio.sleep(min(0.25, max(idle / 4, 0.02)))


def _backlog(fleet: Fleet, enough: int) -> int:
    """Calls and map items that a new worker of this fleet could start."""
    queues = [queue for target, queue in fleet.hub.dispatcher.queues.items() if target in (None, fleet.name)]
    wanted = (task for queue in queues for task in queue if task.size)  # a cancelled call has no size
    waiting = list(itertools.islice(wanted, enough))
    return len(waiting) + max((task.behind for task in waiting), default=0)
