"""One line when links go, and one when they are back, however many go together."""

import math
from collections.abc import Collection

from workers.coordinator.core.outside import Outside, Timer
from workers.coordinator.core.workers import Worker
from workers.protocol.requests import Notice

_GATHER = 1.5
"""A line waits until no link has gone or come for this long."""
_SAME_OUTAGE = 10.0
"""Links that are found silent within this long of the line about others went with those."""


class OutageNotices:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._away: set[Worker] = set()
        self._newly_gone: set[Worker] = set()
        self._newly_back: set[Worker] = set()
        self._said_gone_at = -math.inf
        self._timer: Timer | None = None

    def went(self, worker: Worker) -> None:
        if self._outside.now() > self._said_gone_at + _SAME_OUTAGE:
            self._newly_gone.add(worker)
        self._away.add(worker)
        self._say_soon()

    def came_back(self, worker: Worker) -> None:
        """A link that was hung up is told of only now, since most often that is a death, which has its own line."""
        if worker not in self._away:
            self.went(worker)
        self._away.remove(worker)
        self._newly_back.add(worker)
        self._say_soon()

    def forget(self, worker: Worker) -> None:
        self._away.discard(worker)
        if worker not in self._newly_back:
            self._newly_gone.discard(worker)

    def _say_soon(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._outside.later(_GATHER, self._say)

    def _say(self) -> None:
        if self._newly_gone:
            self._said_gone_at = self._outside.now()
            self._outside.announce(Notice(f"{_links_are(self._newly_gone)} down. Running calls go on meanwhile."))
        if self._newly_back:
            self._outside.announce(Notice(f"{_links_are(self._newly_back)} back."))
        if not self._away:
            self._said_gone_at = -math.inf
        self._newly_gone, self._newly_back = set(), set()


def _links_are(workers: Collection[Worker]) -> str:
    first, *others = workers
    hosts = len({worker.host for worker in workers})
    where = first.host if hosts == 1 else f"{hosts} hosts"
    return (
        f"the links to {len(workers)} workers on {where} are"
        if others
        else f"the link to worker {first.id} on {where} is"
    )
