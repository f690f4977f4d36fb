"""A worker as far as placement goes: what it holds, how quick it has been, and so how much more it may take."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from workers.protocol import messages
from workers.protocol.calls import BATCH_SECONDS, SHORTEST_WORTHWHILE, Call, CallState, Target
from workers.protocol.needs import HostShare
from workers.protocol.parcel import Payload

_MAX_HELD = 1024
_MAX_ROUND_TRIP = 0.25
_LEAST_PACE = 1e-6

Calls = OrderedDict[Call, None]
"""A queue of calls, from any place in which one can be withdrawn at once."""


class SetupCall(Call):
    """A call in `WorkerQueue.setup`. If it is handed back, `returned` puts it there again."""

    state = CallState.QUEUED


class WorkerQueue:
    def __init__(self, worker_id: int, group: str, send: Callable[[list[Any]], None], drained: Callable[[], None]):
        self.id = worker_id
        self.group = group
        self.send = send
        self.drained = drained
        """Called when a closed queue has nothing left to run."""
        self.sent: dict[int, Call] = {}
        """The calls that were sent and not yet answered, by ticket, oldest first."""
        self.setup: deque[Call] = deque()
        """The set-up calls, which go before all others, one at a time."""
        self.own: Calls = OrderedDict()
        """Calls for this worker's id, and those of a pool that wait for its fresh runner or its values."""
        self.inline: dict[int, str] = {}
        """The labels of the nested batches that the worker runs itself just now, by key."""
        self.closed: str | None = None
        """Why the worker takes no new work."""
        self.paused = False
        self.is_away = False
        """Whether the worker's link is broken, and may come back."""
        self.is_spent = False
        """Whether the worker's runner is making way for a fresh one."""
        self.epoch = 0
        self.last_ticket = 0
        self.last_function: Payload | None = None
        self.pace = 0.0
        """How long calls of `last_function` have lately taken."""
        self.round_trip = _MAX_ROUND_TRIP
        self.solo_ticket = 0
        """The last call that was sent with no time limit for those behind it. So none may be sent behind it."""
        self.timed_ticket = 0
        self.timed_since = self.idle_since = 0.0
        """The last call that was sent to an idle worker, which measures the round trip, and when."""
        self.deaths_on_arrival = 0
        self.claim: int | None = None
        """The place, among all calls, of the one that has claimed this worker. It starts no call that came later."""
        self.host, self.share = "", HostShare()
        self.holds: list[WorkerQueue] = []
        """The workers that this one's call with needs holds while it runs, itself first."""
        self.held_by: WorkerQueue | None = None
        self.on_release: Callable[[], None] | None = None
        self.stands_in_for: WorkerQueue | None = None
        """The smaller worker that this one stands in for. This one is then in no pool but its group."""

    def serves(self, target: Target) -> bool:
        if target is None:
            return self.stands_in_for is None
        return self.id in target if type(target) is frozenset else target in (self.id, self.group)

    def is_set_up_with(self, target: Target) -> bool:
        """Whether the `everywhere` calls for that pool are for this worker too."""
        return self.serves(target) or (self.stands_in_for is not None and self.stands_in_for.is_set_up_with(target))

    def may_start(self, calls: Calls) -> bool:
        """Whether the claim on this worker, if any, lets it start the first of these calls."""
        return self.claim is None or next(iter(calls)).order < self.claim

    @property
    def running(self) -> Call | None:
        return next(iter(self.sent.values()), None)

    @property
    def is_available(self) -> bool:
        return self.closed is None and not self.paused and not self.is_away

    @property
    def is_setting_up(self) -> bool:
        return bool(self.setup) or isinstance(self.running, SetupCall)

    @property
    def batch_seconds(self) -> float:
        return max(BATCH_SECONDS, 2 * self.round_trip)

    def room(self) -> int:
        """How many calls the worker may hold, the running one included."""
        if self.last_function is None:
            return 1
        if (oldest := self.running) is not None:
            if oldest.epoch != self.epoch or oldest.spec.alone or oldest.spec.function != self.last_function:
                return 1
            # Only a successor's probe is alone behind others. A call that overtook it would make the runner ignore it.
            if oldest.ticket == self.solo_ticket or next(reversed(self.sent.values())).spec.alone:
                return 1
        batch_seconds = self.batch_seconds
        if self.pace > 2 * batch_seconds:
            return 1
        return min(_MAX_HELD, 2 + int(batch_seconds / (self.pace + _LEAST_PACE)))

    def portion(self, calls: Calls, workers: int) -> int:
        """How many of a pool's calls the worker may take, which leaves the others theirs."""
        even = math.ceil(len(calls) / workers)
        if next(iter(calls)).spec.flags & messages.BATCH:  # a map has sized these itself
            return even
        return max(even, int(SHORTEST_WORTHWHILE / (self.pace + _LEAST_PACE)))
