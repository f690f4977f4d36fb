"""Launches as the coordinator follows them: which of their workers are here, awaited or gone."""

import enum
from typing import Any

from managers.launch import Ending, Launch, State, Status
from workers.observe.tail import quote
from workers.protocol.states import moved

INTERRUPTED = (Ending.PREEMPTED, Ending.REQUEUED, Ending.NODE_FAILURE)
"""The endings after which the scheduler may run the job again."""
_REQUEUE_WAIT = 180.0
"""How long a job that was stopped may take to show up in the queue again."""
_PARTIAL_LOSS_WAIT = 8.0
"""Seconds after which a job that still has healthy workers is taken not to have been stopped as a whole."""


class LaunchState(enum.Enum):
    """The state of an order, or of an allocation that it brought."""

    SUBMITTING = enum.auto()
    ABANDONED = enum.auto()
    """The order is no longer wanted, but the manager is still submitting it."""
    ACTIVE = enum.auto()
    CLOSING = enum.auto()
    """The launch takes no more workers, and is cancelled once those that it has are gone."""
    CANCELLING = enum.auto()
    GONE = enum.auto()


LAUNCH_MOVES = {
    LaunchState.SUBMITTING: {LaunchState.ABANDONED, LaunchState.ACTIVE, LaunchState.CLOSING},
    LaunchState.ABANDONED: {LaunchState.CLOSING},
    LaunchState.ACTIVE: {LaunchState.CLOSING, LaunchState.CANCELLING},
    LaunchState.CLOSING: {LaunchState.CANCELLING},
    LaunchState.CANCELLING: {LaunchState.GONE},
    LaunchState.GONE: set(),
}
_HELD = (LaunchState.ACTIVE, LaunchState.CLOSING)


class Allocation:
    """One job, process or login. Each of its workers has a slot: its index within it."""

    def __init__(self, launch: Launch, *, open_ended: bool) -> None:
        self.state = LaunchState.ACTIVE
        self.launch = launch
        self.open_ended = open_ended
        self.size = launch.count
        self.awaited: set[int] = set() if open_ended else set(range(launch.count or 1))
        self.returning: dict[int, float] = {}
        """The slots whose worker was stopped in a way after which the scheduler may requeue the job, and since when."""
        self.workers: dict[int, int] = {}
        """The id of the worker in each slot."""
        self.was_restarted = False
        """Whether the job's present run is known to follow another."""
        self._last_id_before_run = 0
        """The last id given before the job's present run. Workers with a later id belong to that run."""
        self.status = Status(State.QUEUED)
        self.output = ""
        self.running_for = 0.0
        """Seconds the job has been seen running while workers were awaited."""
        self.dials: dict[str, dict[str, str]] = {}
        """How each attempt to dial a worker went, by announced address."""

    @property
    def expected(self) -> int:
        return len(self.awaited) + len(self.returning)

    @property
    def is_held(self) -> bool:
        return self.state in _HELD

    def move(self, state: LaunchState) -> None:
        self.state = moved(LAUNCH_MOVES, self.state, state)

    def slot_for(self, slot: int | None, siblings: int) -> int | None:
        """The slot for a worker that has just connected, or None if none is wanted."""
        if not self.is_held:
            return None
        if self.open_ended:
            return next(reversed(self.workers), -1) + 1  # they were given in rising order
        if self.size is None:
            self.size, self.awaited = siblings, set(range(siblings))
        if slot is None or not 0 <= slot < self.size:
            slot = min(self.awaited | self.returning.keys(), default=None)
        if slot is None or not (slot in self.awaited or slot in self.returning or slot in self.workers):
            return None
        self.awaited.discard(slot)
        if self.returning.pop(slot, None) is not None:
            self._await_the_returning()
        return slot

    def note_arrival(self, slot: int, last_id: int) -> bool:
        """Note that a worker joins in this slot. True if that is the first sign of the job's start or restart."""
        is_restart = self.workers.get(slot, 0) > self._last_id_before_run or self.status.ending in INTERRUPTED
        if self.status.state is State.RUNNING and not is_restart:
            return False
        self.status, self.was_restarted, self._last_id_before_run = Status(State.RUNNING), is_restart, last_id
        return True

    def failed_slots(self, connect_timeout: float) -> tuple[set[int], str]:
        """The awaited workers that will not come, going by the last status, and what happened to the job."""
        status = self.status
        if status.ending is Ending.NEVER_STARTS:
            return set(self.awaited), "can never start"
        if status.state is State.ENDED:
            how = "ended" if status.ending in (None, Ending.EXITED) else f"ended ({status.ending.value})"
            return set(self.awaited), f"{how} before its workers connected"
        if status.state is State.RUNNING and (exited := self.awaited & status.exited):
            return exited, f"runs, but {len(exited)} of its workers ended before they connected"
        if self.running_for > connect_timeout:
            return set(self.awaited), f"runs, but its workers did not connect within {connect_timeout:g} s"
        return set(), ""

    def settle_returning(self, now: float, *, partly_well: bool) -> int:
        """Decide, from the last status, about slots that may be requeued. Returns how many are gone for good."""
        if not self.returning:
            return 0
        if self.status.state is State.QUEUED:
            self._await_the_returning()
            return 0
        waited = now - min(self.returning.values())
        over = self.status.state is State.ENDED or self.status.ending in (Ending.CANCELLED, Ending.TIME_LIMIT)
        if not over and waited < (_PARTIAL_LOSS_WAIT if partly_well else _REQUEUE_WAIT):
            return 0
        gone, self.returning = len(self.returning), {}
        return gone

    def _await_the_returning(self) -> None:
        self.awaited.update(self.returning)
        self.returning = {}
        self.running_for = 0.0

    def explain(self, what_happened: str) -> str:
        status = self.status
        text = f"{self.launch.job_id} {what_happened}" + (f": {status.reason}" if status.reason else "")
        text += f"\nCommand: {self.launch.command}" + quote("Last output", self.output)
        attempts = [f"{endpoint} ({outcome})" for dial in self.dials.values() for endpoint, outcome in dial.items()]
        if attempts:
            text += f"\nThe driver in turn tried {', '.join(attempts[:20])}."
        return text + (f"\nLikely fix: {fix}" if (fix := status.fix or self._guess_fix(bool(attempts))) else "")

    def _guess_fix(self, dialled: bool) -> str:
        if dialled:
            return (
                "no network path works in either direction. Ask for an open port range and give it to Cluster(listen=)."
            )
        if self.status.state is State.RUNNING and not self.status.exited:
            return "if `setup` or Python starts slowly there, give add_workers a longer connect_timeout."
        return ""


class Order:
    """One request to a manager, from its submission until its last allocation is gone."""

    def __init__(self, group: str, count: int | None, assumed: int, *, elastic: bool) -> None:
        self.group, self.count, self.elastic = group, count, elastic
        self.state = LaunchState.SUBMITTING
        self.allocations: list[Allocation] = []
        self.wanted = self.assumed = assumed
        """How many workers the order is still to bring while it is submitted, and how many it was for."""
        self.name = self.cookie = ""
        """The job name and the cookie that the order was submitted with."""
        self.placed_at = 0.0
        self.has_failed = self.is_watched = False
        self.refusal = ""
        """Why a worker of this order was last turned away."""
        self.script: Any = None
        """What the driver has said of itself, for the workers' first call."""

    @property
    def is_submitted(self) -> bool:
        return self.state not in (LaunchState.SUBMITTING, LaunchState.ABANDONED)

    @property
    def expected(self) -> int:
        """Workers yet to join. At least this many, while its size is unknown."""
        if self.state is LaunchState.ACTIVE:
            return sum(allocation.expected for allocation in self.allocations)
        return self.wanted if self.state is LaunchState.SUBMITTING else 0

    @property
    def has_unknown_size(self) -> bool:
        unsized = any(allocation.size is None and allocation.is_held for allocation in self.allocations)
        return self.state is LaunchState.SUBMITTING or (self.state is LaunchState.ACTIVE and unsized)

    @property
    def is_cancelling(self) -> bool:
        return any(allocation.state is LaunchState.CANCELLING for allocation in self.allocations)

    def move(self, state: LaunchState) -> None:
        self.state = moved(LAUNCH_MOVES, self.state, state)

    def give_up(self, count: int) -> int:
        """Stop waiting for up to `count` workers. Returns how many that was."""
        if self.state is LaunchState.SUBMITTING:
            self.wanted -= (dropped := min(count, self.wanted))
            return dropped
        dropped = 0
        for allocation in reversed(self.allocations) if self.state is LaunchState.ACTIVE else ():
            for slot in sorted(allocation.awaited | allocation.returning.keys(), reverse=True)[: count - dropped]:
                allocation.awaited.discard(slot)
                allocation.returning.pop(slot, None)
                dropped += 1
        return dropped
