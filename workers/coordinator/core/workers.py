"""One worker as the coordinator sees it, and what to say when it is lost."""

import enum
from typing import Any, NamedTuple, Protocol

from managers.launch import Ending, Status
from workers.coordinator.core.allocations import Allocation, Order
from workers.coordinator.core.queues import WorkerQueue
from workers.observe.tail import Tail, quote
from workers.protocol.calls import Fault
from workers.protocol.states import moved

_ENDINGS = {ending: f"was {ending.value}" for ending in (Ending.CANCELLED, Ending.PREEMPTED, Ending.REQUEUED)}


class WorkerState(enum.Enum):
    """The state of a worker. The values are what `worker_info` says."""

    STARTING = "starting"
    READY = "ready"
    RESTARTING = "restarting"
    DRAINING = "draining"
    REMOVED = "removed"
    LOST = "lost"


class Standing(enum.Enum):
    """What a worker means for the size of its group."""

    COUNTED = enum.auto()
    MAY_BE_REQUEUED = enum.auto()
    """The worker counts, though its scheduler has warned it: the same job may bring it back."""
    GIVEN_UP = enum.auto()
    """The worker's place is free for a successor."""
    DISMISSED = enum.auto()
    UNFIT = enum.auto()
    """The worker was dismissed because it could not set itself up."""


_LEAVING = {WorkerState.DRAINING, WorkerState.REMOVED, WorkerState.LOST}
WORKER_MOVES = {
    WorkerState.STARTING: {WorkerState.READY, *_LEAVING},
    WorkerState.READY: {WorkerState.RESTARTING, *_LEAVING},
    WorkerState.RESTARTING: {WorkerState.READY, *_LEAVING},
    WorkerState.DRAINING: _LEAVING,
    WorkerState.REMOVED: set(),
    WorkerState.LOST: set(),
}
_DISMISSED = {Standing.DISMISSED, Standing.UNFIT}
_COUNTED = {Standing.COUNTED, Standing.MAY_BE_REQUEUED}
STANDING_MOVES = {
    Standing.COUNTED: set(Standing),
    Standing.MAY_BE_REQUEUED: set(Standing),
    Standing.GIVEN_UP: {Standing.GIVEN_UP, *_DISMISSED},
    Standing.DISMISSED: _DISMISSED,
    Standing.UNFIT: {Standing.UNFIT},
}


class Line(Protocol):
    """The core's connection to a worker."""

    @property
    def contact(self) -> Any:
        """What a later coordinator needs to let the worker back in."""

    def send_calls(self, calls: list[Any]) -> None: ...
    def command(self, *message: Any) -> None: ...
    def cut(self) -> None: ...
    def is_cut_off(self) -> bool:
        """Whether the way to the worker is down at this end: the coordinator's own network, or an SSH login."""

    def redial(self) -> None:
        """Dial a worker that has missed heartbeats, if it waits to be dialled: a relay hides a silent link."""

    def set_up_runner(self) -> None:
        """Queue all that a new runner must do first, and forget all about the one before."""


class WorkerRecord(NamedTuple):
    """What is known of a worker, here or gone."""

    info: tuple[Any, ...]
    tail: Tail
    fate: str = ""


class Worker:
    line: Line
    queue: WorkerQueue

    def __init__(self, worker_id: int, host: str, order: Order, allocation: Allocation, slot: int, now: float) -> None:
        self.id, self.host, self.order, self.allocation, self.slot = worker_id, host, order, allocation, slot
        self.state, self.standing = WorkerState.STARTING, Standing.COUNTED
        self.is_connected = True
        """Whether the worker has a link. Without one, it keeps its state until its manager has said why."""
        self.is_hurried = False
        """Whether Ctrl-C has skipped the wait for the worker's exit handlers."""
        self.may_linger = False
        """Whether the worker, once dismissed, may first finish its call and hand over the values that it keeps."""
        self.joined_at = now
        self.pid = self.restarts = self.peak_memory = self.silent_checks = self.answers = 0
        self.tail = Tail()
        self.cause: str | None = None
        """Why the worker is going, as far as that is known without asking the scheduler."""
        self.fault = Fault.SUSPECT

    def __str__(self) -> str:
        return f"Worker {self.id} on {self.host} (job {self.allocation.launch.job_id})"

    @property
    def counts(self) -> bool:
        return self.standing in _COUNTED

    @property
    def is_dismissed(self) -> bool:
        return self.standing in _DISMISSED

    @property
    def is_leaving(self) -> bool:
        return self.state in _LEAVING

    @property
    def takes_work(self) -> bool:
        return self.state in (WorkerState.READY, WorkerState.RESTARTING)

    def stand(self, standing: Standing) -> None:
        self.standing = moved(STANDING_MOVES, self.standing, standing)

    def drop(self, cause: str) -> None:
        """Cut the link of a worker that cannot be talked to."""
        self.cause = self.cause or cause
        self.line.cut()

    def record(self, fate: str = "") -> WorkerRecord:
        job = self.allocation.launch.job_id
        return WorkerRecord(
            (self.id, self.host, self.pid, job, self.state.value, self.restarts, self.peak_memory), self.tail, fate
        )

    def obituary(self, status: Status, failure: Exception | None) -> str:
        if self.is_dismissed:
            return f"{self} was removed: {self.cause}."
        if status.ending is Ending.LOGIN_LOST:
            return f"{self} was lost. {status.reason}" + quote("Last output", self.tail.text())
        causes = [self.cause] if self.cause else []
        if status.ending not in (None, Ending.EXITED):
            causes.insert(0, f"its job {_ENDINGS.get(status.ending, status.ending.value)}")
        if not causes:
            broken = f" ({failure})" if failure else ""
            causes = [f"its link closed without a word{broken}: its supervisor was killed, or the connection was cut"]
        text = f"{self} was lost: {'; '.join(causes)}." + (f" The job: {status.reason}" if status.reason else "")
        text += quote("Last output", self.tail.text()) + quote("The job's own output", self.allocation.output, lines=10)
        return text + (f"\nLikely fix: {status.fix}" if status.fix else "")
