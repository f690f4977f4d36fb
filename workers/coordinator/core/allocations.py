"""One launch as the driver follows it: which of its workers are here, awaited or gone."""

import time
from typing import TYPE_CHECKING

from managers.launch import Ending, Launch, State, Status
from workers.observe.tail import quote

if TYPE_CHECKING:
    from workers.coordinator.core.membership import Worker

_REQUEUE_WAIT = 180.0
"""How long a job that was stopped may take to show up in the queue again."""
_PARTIAL_LOSS_WAIT = 8.0
"""If some of its workers are still well after this long, the job was not stopped as a whole."""


class Job:
    """Each worker has a slot: its index within the launch."""

    def __init__(self, launch: Launch, *, open_ended: bool) -> None:
        self.launch = launch
        self.open_ended = open_ended
        self.size = launch.count
        self.awaited: set[int] = set() if open_ended else set(range(launch.count or 1))
        self.returning: dict[int, float] = {}
        """Slots whose worker was stopped in a way after which the scheduler may requeue the job, and since when."""
        self.workers: dict[int, Worker] = {}
        self.status = Status(State.QUEUED)
        self.output = ""
        self.running_for = 0.0
        """Seconds it has been seen running while workers were awaited."""
        self.dials: dict[str, dict[str, str]] = {}
        """By announced address: how each attempt to dial it went."""
        self.retired = False

    @property
    def expected(self) -> int:
        return len(self.awaited) + len(self.returning)

    def look(self) -> tuple[Status, str]:
        """Blocks."""
        try:
            status = self.launch.status()
            return status, "" if status.state is State.QUEUED else self.launch.output()
        except Exception as error:
            return Status(State.ENDED, f"its manager failed: {error!r}", Ending.EXITED), ""

    def note_start(self) -> None:
        """Blocks. Lets the manager see where the job runs: after a requeue the scheduler no longer says."""
        self.launch.expect_change()
        self.launch.status()

    def seat(self, slot: int | None, siblings: int) -> int | None:
        """The slot for a worker that has just connected, or None if none is wanted."""
        if self.retired:
            return None
        if self.open_ended:
            return next(reversed(self.workers), -1) + 1  # they were seated in rising order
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

    def settle_returning(self) -> int:
        """Decide, from the last status, about slots that may be requeued. Returns how many are gone for good."""
        if not self.returning:
            return 0
        if self.status.state is State.QUEUED:
            self._await_the_returning()
            return 0
        partly_well = any(worker.state == "ready" for worker in self.workers.values())
        waited = time.monotonic() - min(self.returning.values())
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
