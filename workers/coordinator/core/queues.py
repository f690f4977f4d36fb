"""A worker as far as dispatch goes: what it holds, how quick it has been, and so how much more it may take."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from workers.client.base import SHORTEST_WORTHWHILE, Target, Task
from workers.protocol import messages
from workers.protocol.parcel import Payload

_MAX_HELD = 1024
_BATCH_SECONDS = 0.008
_MAX_ROUND_TRIP = 0.25
_LEAST_PACE = 1e-6


class Seat:
    def __init__(self, worker_id: int, group: str, send: Callable[[list[Any]], None], drained: Callable[[], None]):
        self.id = worker_id
        self.group = group
        self.send = send
        self.drained = drained
        """Called when a closed seat has nothing left to run."""
        self.flights: dict[int, Task] = {}
        """Sent and not yet answered, by ticket, oldest first."""
        self.setup: deque[Task] = deque()
        """Goes before all else, one at a time."""
        self.own: deque[Task] = deque()
        self.closed: str | None = None
        """Why it takes no new work."""
        self.paused = False
        self.epoch = 0
        self.last_ticket = 0
        self.last_function: Payload | None = None
        self.pace = 0.0
        """How long calls of `last_function` have lately taken."""
        self.round_trip = _MAX_ROUND_TRIP
        self.solo_ticket = 0
        """The last that was sent with no limit on patience. Nothing may wait behind it: nobody would hand that back."""
        self.lone_ticket = 0
        self.lone_sent_at = 0.0
        self.idle_since = time.monotonic()
        self.deaths_on_arrival = 0

    def serves(self, target: Target) -> bool:
        return target is None or (self.id in target if type(target) is frozenset else target in (self.id, self.group))

    @property
    def batch_seconds(self) -> float:
        return max(_BATCH_SECONDS, 2 * self.round_trip)

    def timed(self, task: Task, seconds: float) -> None:
        """It has answered, and the task ran for this long."""
        if task.ticket == self.lone_ticket:
            self.round_trip = min(self.round_trip, max(0.0, time.monotonic() - self.lone_sent_at - seconds))
        if task.function == self.last_function:
            self.pace = seconds if seconds > self.pace else 0.75 * self.pace + 0.25 * seconds
        else:
            self.last_function, self.pace = task.function, seconds

    def room(self) -> int:
        """How many tasks it may hold, the running one included."""
        if self.last_function is None:
            return 1
        if self.flights:
            oldest = next(iter(self.flights.values()))
            if oldest.epoch != self.epoch or oldest.alone or oldest.function != self.last_function:
                return 1
            if oldest.ticket == self.solo_ticket:
                return 1
        batch_seconds = self.batch_seconds
        if self.pace > 2 * batch_seconds:
            return 1
        return min(_MAX_HELD, 2 + int(batch_seconds / (self.pace + _LEAST_PACE)))

    def share(self, queue: deque[Task], seats: int) -> int:
        """How much of a pool's queue it may take, which leaves the others theirs."""
        even = math.ceil(len(queue) / seats)
        if queue[0].flags & messages.BATCH:  # a map has sized these itself
            return even
        return max(even, int(SHORTEST_WORTHWHILE / (self.pace + _LEAST_PACE)))
