"""Taking several workers at once, for a gang or for a call with needs.

Each takes all its workers in one step or none, so none holds some while it waits for others. One that must not be
passed over any longer *claims* workers, which then start no call that was made after it. The oldest wins.
"""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

from workers.coordinator.core.outside import Outside, Timer
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class Claimants(Protocol):
    @property
    def waiting(self) -> int: ...
    def attempts(self, *, is_thorough: bool) -> Iterable[tuple[int, Callable[[], object]]]:
        """The calls that may be next: each one's place among all calls, and what starts it or claims for it."""

    def fill_gaps(self) -> None:
        """Start calls on the workers that are still free after the attempts."""


class Reservations:
    def __init__(self, outside: Outside, placement: Placement, is_blocked: Callable[[int], bool]) -> None:
        """`is_blocked` says whether a worker's call waits for another call, or for a channel."""
        self._outside, self._placement, self._is_blocked = outside, placement, is_blocked
        self.claimants: list[Claimants] = []
        self._claims: dict[WorkerQueue, int] = {}
        self._marked: set[WorkerQueue] = set()
        """The workers that have been claimed since the last look began."""
        self._timer: Timer | None = None
        self._is_due, self._pause = False, _SHORTEST_PAUSE

    def look_soon(self) -> None:
        """Schedule a look at the waiting calls. Not at once: those that came with a new one are not queued yet."""
        if self._pause > _SHORTEST_PAUSE and self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._pause = _SHORTEST_PAUSE
        if not self._is_due:
            self._is_due = True
            self._outside.later(0, self._look)

    def worker_is_idle(self) -> None:
        if self._timer is not None:
            self.look_soon()

    def is_free(self, queue: WorkerQueue, order: int) -> bool:
        """Whether the worker is idle, and not claimed by a call earlier than this place."""
        return queue.id in self._placement.idle and self._claims.get(queue, math.inf) >= order

    def claim(self, queues: Iterable[WorkerQueue], order: int) -> None:
        """Claim these workers until the next look, unless one waits for a call, which this might hold back."""
        queues = [queue for queue in queues if self._claims.get(queue, math.inf) >= order]
        is_safe = not any(
            self._is_blocked((queue.held_by or queue).id) for queue in queues if not self.is_free(queue, order)
        )
        for queue in queues if is_safe else ():
            self._claims[queue] = order
            self._marked.add(queue)
            self._placement.claim(queue, order)

    def _look(self, *, is_thorough: bool = False) -> None:
        self._is_due, earlier, self._claims = False, self._marked, {}
        self._marked = set()
        attempts = [one for claimants in self.claimants for one in claimants.attempts(is_thorough=is_thorough)]
        for _, attempt in sorted(attempts, key=lambda one: one[0]):
            attempt()
        for claimants in self.claimants:
            claimants.fill_gaps()
        for queue in earlier - self._marked:
            self._placement.claim(queue, None)
        if self._timer is None and (self._marked or any(claimants.waiting for claimants in self.claimants)):
            self._timer = self._outside.later(self._pause, self._look_again)

    def _look_again(self) -> None:
        """Look again after a pause, since workers come and go, and calls begin to wait for others, unannounced."""
        self._timer, self._pause = None, min(2 * self._pause, _LONGEST_PAUSE)
        self._look(is_thorough=True)
