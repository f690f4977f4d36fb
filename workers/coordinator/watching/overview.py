"""The jobs and maps of a cluster, as `workers top` lists them."""

import time
from collections import deque
from collections.abc import Iterator, Mapping

from managers.launch import State
from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.links import WorkerLink
from workers.coordinator.peers import Peer
from workers.protocol import requests
from workers.protocol.views import JobView, MapView

_MOST_MAPS, _ENDED_MAPS = 100, 3


class Maps:
    """As their clients tell of them."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[Peer, MapView]] = {}
        self._ended: deque[MapView] = deque(maxlen=_ENDED_MAPS)

    def hear(self, peer: Peer, news: requests.MapProgress) -> None:
        left = None if news.total is None or not news.rate else (news.total - news.done - news.failed) / news.rate
        view = MapView(news.name, news.done, news.failed, news.total, news.rate, left, news.has_ended)
        if not news.has_ended:
            self._running[news.key] = peer, view
            if len(self._running) > _MOST_MAPS:
                del self._running[next(iter(self._running))]
        elif self._running.pop(news.key, None) is not None:
            self._ended.appendleft(view._replace(time_to_go=None))

    def views(self) -> list[MapView]:
        return [*(view for peer, view in self._running.values() if not peer.is_gone), *self._ended]


def jobs(core: ClusterCore, links: Mapping[int, WorkerLink]) -> Iterator[JobView]:
    for group in core.groups.values():
        manager = repr(group.manager)
        for order in group.orders:
            if not order.is_submitted:
                yield JobView("", manager, "submitting", "", 0, order.expected, None)
            for allocation in (one for one in order.allocations if one.is_held):
                readings = [links[worker].meter.readings for worker in allocation.workers.values() if worker in links]
                ends = [one.last_at + one.last.time_left for one in readings if one.last.time_left is not None]
                # A job's status is looked up only while workers are awaited.
                state = State.RUNNING if readings or allocation.open_ended else allocation.status.state
                reason = allocation.status.reason if allocation.expected else ""
                left = max(0.0, min(ends) - time.monotonic()) if ends else None
                counts = len(allocation.workers), allocation.expected
                yield JobView(allocation.launch.job_id, manager, state.value, reason, *counts, left)


def queued_calls(core: ClusterCore) -> int:
    placement = core.placement
    for_one_worker = sum(len(queue.own) for queue in placement.workers.values())
    return sum(map(len, placement.pools.values())) + for_one_worker + core.gangs.waiting
