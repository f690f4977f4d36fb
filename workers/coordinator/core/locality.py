"""A call for a pool prefers the worker that holds its large inputs, or that is still awake.

If the holder is busy, the call waits for it about as long as fetching them would take. Then it goes to the pool.
"""

from collections import Counter
from collections.abc import Collection

from workers.coordinator.core.outside import Outside
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.protocol import messages
from workers.protocol.calls import Call
from workers.protocol.parcel import Ref
from workers.protocol.transfers import LARGE

_BYTES_A_SECOND = 100 << 20
_LONGEST_WAIT = 2.0
"""The longest wait for a value's worker. It also bounds that for an unmade value, whose call may need the waiter."""
_RECHECK = 0.05
_PLACED_OTHERWISE = messages.BATCH | messages.GANG
QUICK = 0.0005
"""A function is quick if it has lately taken less than this many seconds."""
_CALLS_PER_TURN, _END_OF_A_RUN = 64, 0.01
"""A run of calls of one function ends with a pause of this many seconds."""


class Located(Ref):
    """A value that some workers have, and others would have to fetch."""

    users: set[int]
    size: int | None = None
    """The value's rough size in bytes. None until it has been made."""
    home = 0
    """The worker that has or is to have the only copy, if there is one."""

    @property
    def weight(self) -> int:
        return int(_LONGEST_WAIT * _BYTES_A_SECOND) if self.size is None else self.size


class Making(Call):
    """A call whose result stays where it runs."""

    made: Located


class Locality:
    def __init__(self, outside: Outside, placement: Placement) -> None:
        self._outside, self._placement = outside, placement
        self._waiting: dict[Call, tuple[WorkerQueue, float]] = {}
        """The calls that wait for a busy worker, each with that worker and since when."""
        self._run_length = 0

    @property
    def holds_back(self) -> bool:
        return bool(self._waiting)

    def place(self, call: Call) -> bool:
        """Queue the call for the worker that has its large inputs, if any. Returns whether it did."""
        target, worker = call.spec.target, None
        if (
            type(target) is not int
            and not (call.spec.flags & _PLACED_OTHERWISE or call.spec.needs)
            and (inputs := _large_inputs(call))
        ):
            worker = self._home_of(call, inputs) or self._idle_user(call, max(inputs, key=lambda one: one.weight).users)
        if isinstance(call, Making):  # so that the next call of a pipeline can follow it
            call.made.home = target if type(target) is int else worker.id if worker else 0
        if worker is None:
            return False
        if worker.id not in self._placement.idle:
            if not self._waiting:
                self._outside.later(_RECHECK, self._review)
            self._waiting[call] = worker, self._outside.now()
        self._placement.set_apart(call, worker)
        return True

    def favour_the_last_worker(self, call: Call) -> None:
        """In a long run of lone quick calls, prefer the last worker, which is still awake. First visit every worker."""
        idle = self._placement.idle
        last = idle[next(reversed(idle))]
        follows = last.last_function == call.spec.function and self._outside.now() - last.idle_since < _END_OF_A_RUN
        self._run_length = self._run_length + 1 if follows else 0
        if self._run_length >= len(idle) and self._run_length % _CALLS_PER_TURN and last.pace < QUICK:
            idle.move_to_end(last.id, last=False)

    def _home_of(self, call: Call, inputs: list[Located]) -> WorkerQueue | None:
        held: Counter[int] = Counter()
        for value in inputs:
            held[value.home] += value.weight
        homes = (self._placement.workers.get(home) for home, _ in held.most_common())
        return next((one for one in homes if one and one.is_available and one.serves(call.spec.target)), None)

    def _idle_user(self, call: Call, users: Collection[int]) -> WorkerQueue | None:
        idle = self._placement.idle
        both = (idle[one] for one in min(idle, users, key=len) if one in idle and one in users)
        return next((worker for worker in both if worker.serves(call.spec.target)), None)

    def _review(self) -> None:
        now = self._outside.now()
        for call, (worker, since) in list(self._waiting.items()):
            held = sum(value.weight for value in _large_inputs(call) if value.home == worker.id)
            if call not in worker.own or now - since >= min(held / _BYTES_A_SECOND, _LONGEST_WAIT):
                del self._waiting[call]
                self._placement.return_to_pool(call, worker)
        if self._waiting:
            self._outside.later(_RECHECK, self._review)


def _large_inputs(call: Call) -> list[Located]:
    own = call.made if isinstance(call, Making) else None
    refs = dict.fromkeys(call.spec.refs)
    return [ref for ref in refs if isinstance(ref, Located) and ref is not own and ref.weight >= LARGE]
