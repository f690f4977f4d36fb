"""`max_memory`: workers with twice the memory, for the map items that ran out of it.

They are a group of their own, which adapts from zero, takes only such items, and ends with the group that it serves.
"""

from collections.abc import Callable

from managers.base import ClusterManager, with_more_memory
from workers.coordinator.core.groups import Bounds, Group
from workers.coordinator.core.outside import Outside
from workers.coordinator.core.workers import Worker
from workers.protocol import messages
from workers.protocol.requests import Notice

_IDLE_SECONDS = 5.0
"""Enough for the next item that runs out to find the worker still there."""


class Enlarging:
    def __init__(
        self,
        outside: Outside,
        open_group: Callable[[ClusterManager, float], Group],
        adapt: Callable[[Group, Bounds], None],
    ) -> None:
        self._outside, self._open_group, self._adapt = outside, open_group, adapt

    def group_for(self, group: Group, worker: Worker) -> str | None:
        """For what this worker was running when it ran out. None if that is no map's, or no more may be had."""
        call = worker.queue.running
        if call is None or not call.spec.flags & messages.BATCH or group.closed:
            return None
        # One group for each pool, since its workers replay that pool's `everywhere` calls.
        if (larger := group.larger.get(call.spec.target)) is None:
            if (manager := with_more_memory(group.manager)) is None:
                return None
            larger = group.larger[call.spec.target] = self._open_group(manager, group.connect_timeout)
            larger.origin, larger.stands_in_for, larger.established = group.origin, worker.queue, True
        if not larger.size:
            more = f"{(larger.manager.memory or 0) >> 20} MiB"
            text = f"an item ran out of memory on worker {worker.id}. It runs again on a worker with {more}."
            self._outside.announce(Notice(text))
        if larger.bounds is None:
            most = group.bounds.maximum if group.bounds else max(group.size, 1)
            self._adapt(larger, Bounds(0, most, _IDLE_SECONDS))
        return larger.name
