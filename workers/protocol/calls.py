"""A call as every part sees it, and when one that ended without an answer runs again."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workers.errors import WorkersError
from workers.protocol.needs import Need
from workers.protocol.parcel import Parcel, Payload, Ref

# A call, as every part sees it.

DRIVER_ID = 1
BATCH_SECONDS = 0.008
"""How long a batch should run, unless a round trip to its worker takes longer."""
SHORTEST_WORTHWHILE = 0.001
"""The fewest seconds of work that are worth spreading over workers. Less is quicker to leave with one."""
SLOW_FROM, SLOWEST_KEPT = 0.005, 10
"""Seconds from which a call or item may be listed as slow, and how many are."""

Target = int | frozenset[int] | str | None
"""Where a call may run: on one worker, one of several, one of the group with this name, or any."""


class Fault(enum.IntEnum):
    """Whose doing it was, when a call ends without an answer."""

    NOBODY = 0
    """The scheduler or the user took the worker away."""
    SUSPECT = 1
    """The whole worker died, perhaps of this call."""
    CRASH = 2
    MAYBE_A_LEAK = 3
    """The call's runner ran out of memory, which the work that it had run before may have filled."""
    TIMEOUT = 4
    FINAL = 5
    """The call cannot or must not run anywhere."""
    OUT_OF_MEMORY = 6
    """A fresh runner ran out of memory. Only a supervisor says this. To the call it is a CRASH."""

    @property
    def hides_reads(self) -> bool:
        """Whether the call may have died of a file that it read, and could not say which."""
        return self not in (Fault.NOBODY, Fault.FINAL)


class CallSpec(NamedTuple):
    """What to run, and where."""

    function: Payload
    arguments: Payload
    flags: int = 0
    target: Target = None
    timeout: float | None = None
    state: int = 0
    """The number of the driver's state when the call was made. With 0 the worker stays as it is."""
    awaited: bool = False
    """Whether the caller does nothing but wait for the call, so that it may as well run in the caller's thread."""
    checkpoint: Payload | None = None
    size: int = 1
    """The number of map items in the call. Those that have not started can be handed back."""
    behind: int = 0
    """How many items the call's map has yet to send, for groups that grow with the backlog."""
    alone: bool = False
    """Whether the call is sent alone: it may have killed a worker, and nothing else is to be blamed instead."""
    label: str = ""
    """A name for a batch's first item, which is the same in each run of the call that maps."""
    planned: float = 0.0
    """The seconds that a batch is expected to take, if it may be longer than the usual."""
    name: str = ""
    """The name of the user's function. The library's own calls have none."""
    items: tuple[int, int | Sequence[int]] | None = None
    """A batch's map key, and its items' indices. Of consecutive ones only the first is given."""
    needs: Need | None = None

    @property
    def refs(self) -> Sequence[Ref]:
        return [ref for payload in self[:2] if isinstance(payload, Parcel) for ref in payload.refs]


class CallState(enum.IntEnum):
    NEW = enum.auto()
    QUEUED = enum.auto()
    SENT = enum.auto()
    STOPPING = enum.auto()
    """The call was sent, and its worker has been told to interrupt it."""
    ENDED = enum.auto()


CALL_MOVES = {
    CallState.NEW: {CallState.QUEUED, CallState.ENDED},
    CallState.QUEUED: {CallState.QUEUED, CallState.SENT, CallState.ENDED},
    CallState.SENT: {CallState.QUEUED, CallState.STOPPING, CallState.ENDED},
    CallState.STOPPING: {CallState.STOPPING, CallState.ENDED},
    CallState.ENDED: set(),
}


class Call:
    """A call on its way. A subclass hears what becomes of it; its methods run on an I/O thread and must not block."""

    caller: Any = None
    """The `contextvars` context in which to show its output, which tells a notebook the cell."""
    on_reads: Callable[[Sequence[Any] | None], object] | None = None

    # The coordinator's own notes.
    state = CallState.NEW
    sent_to: Any = None
    attempts: Any = None
    order = ticket = epoch = 0

    def __init__(self, spec: CallSpec) -> None:
        self.spec = spec

    def starting(self, worker: int) -> bool:
        """Called as the call is being sent. Returning False drops it."""
        return True

    def returned(self) -> None:
        """Called when the call did not start after all, and waits again."""

    def printed(self, data: bytes) -> None:
        """Called with more of the call's output."""

    def shortened(self, keep: int) -> None:
        """Called when only the batch's first `keep` items will run."""

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.spec = self.spec._replace(checkpoint=checkpoint)

    def has_read(self, reads: Sequence[Any] | None) -> None:
        """Called with the files that a traced call has used, or with None if it died before it could say."""
        if self.on_reads is not None:
            self.on_reads(reads)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        raise NotImplementedError

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        """Called when the call ends without an answer. `item` is the one that was running, or -1 if unknown."""
        raise NotImplementedError


# When work that ended without an answer runs again. Live calls, map items and detached jobs all ask here.

MAX_REQUEUES = 100
"""How often one call or map item may be requeued or resumed from a checkpoint."""
MAX_STRIKES = 2
"""How often work may kill its process before it is no longer run again."""


class RerunVerdict(enum.Enum):
    RUN_AGAIN = enum.auto()
    FAILED = enum.auto()
    """The work fails with the error of its last run."""
    REQUEUED_TOO_OFTEN = enum.auto()


class Attempts:
    """What has befallen one call or item so far."""

    def __init__(self, requeues: int = 0, strikes: int = 0) -> None:
        self.requeues, self.strikes = requeues, strikes
        self.needs_fresh_runner = False

    def made_progress(self) -> None:
        """Note that the work saved a checkpoint, and so is not stuck on one crash."""
        self.strikes = 0

    def requeued(self) -> RerunVerdict:
        self.requeues += 1
        return RerunVerdict.RUN_AGAIN if self.requeues <= MAX_REQUEUES else RerunVerdict.REQUEUED_TOO_OFTEN

    def cut_off(self, fault: Fault, *, repeatable: bool) -> RerunVerdict:
        """Whether work that ended without an answer runs again.

        A map's item is `repeatable`. A call runs at most once, unless it has saved a checkpoint.
        """
        if fault >= Fault.TIMEOUT or not repeatable:
            self.strikes = 0
            return RerunVerdict.FAILED
        self.strikes += fault is not Fault.NOBODY
        if fault is Fault.MAYBE_A_LEAK:  # only a run in a process of its own can show that it needs too much
            self.needs_fresh_runner = True
            return self.requeued()
        return RerunVerdict.FAILED if self.strikes >= MAX_STRIKES else self.requeued()


def requeued_too_often() -> WorkersError:
    return WorkersError(f"The call was requeued {MAX_REQUEUES} times without finishing, which is the limit.")


LARGER_GROUP = "_larger_group"


def with_larger_group(loss: Exception, larger_group: str | None) -> Exception:
    """Marks the loss of a batch with the group, if there is one, whose workers have more memory for its item."""
    if larger_group is not None:
        vars(loss)[LARGER_GROUP] = larger_group
    return loss
