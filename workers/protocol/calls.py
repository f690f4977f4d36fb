"""A call, as every part sees it."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.protocol.parcel import Parcel, Payload, Ref

DRIVER_ID = 1
SHORTEST_WORTHWHILE = 0.001
"""Fewer seconds of work than this cost more to spread over workers than to leave with one."""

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
    """Its runner ran out of memory, which the work that it had run before may have filled."""
    TIMEOUT = 4
    FINAL = 5
    """It cannot or must not run anywhere."""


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
    """Whether its caller does nothing but wait for it, so that it may as well run in the caller's thread."""
    checkpoint: Payload | None = None
    size: int = 1
    """Map items in it. Those that have not started can be handed back."""
    behind: int = 0
    """Further items that its map has yet to send, for groups that grow with the backlog."""
    alone: bool = False
    """It may have killed a worker, so nothing is sent along with it that could be blamed instead."""
    label: str = ""
    """Names a batch's first item, alike in each run of the call that maps."""
    planned: float = 0.0
    """The seconds that a batch is expected to take, if it may be longer than the usual."""
    map_key: int = 0
    """Alike for all batches of one map."""

    @property
    def refs(self) -> Sequence[Ref]:
        return [ref for payload in self[:2] if isinstance(payload, Parcel) for ref in payload.refs]


class CallState(enum.IntEnum):
    NEW = enum.auto()
    QUEUED = enum.auto()
    SENT = enum.auto()
    STOPPING = enum.auto()
    """Sent, and its worker has been told to interrupt it."""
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

    # The coordinator's own notes.
    state = CallState.NEW
    sent_to: Any = None
    attempts: Any = None
    order = ticket = epoch = 0

    def __init__(self, spec: CallSpec) -> None:
        self.spec = spec

    def starting(self, worker: int) -> bool:
        """It is being sent. False drops it."""
        return True

    def returned(self) -> None:
        """It did not start after all, and waits again."""

    def printed(self, data: bytes) -> None:
        """More of its output."""

    def shortened(self, keep: int) -> None:
        """Only its first `keep` items will run."""

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.spec = self.spec._replace(checkpoint=checkpoint)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        raise NotImplementedError

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        """`item` is the one that was running, or -1 if that is not known."""
        raise NotImplementedError
