"""Requests about calls and gangs, and the events of a call."""

from typing import Any

from workers.protocol.calls import CallSpec, Target
from workers.protocol.parcel import Payload
from workers.protocol.requests.base import CallKey, Request


class MarkOrigin(Request):
    """A runner asks for a ref for a call that it holds back. That goes last among the refs of the call's arguments."""


class Submit(Request):
    """Submits a call. Answers with QUEUED, RUN_INLINE, RUN_ON_THREAD or OFFERED."""

    key: int
    spec: CallSpec


QUEUED, RUN_INLINE, RUN_ON_THREAD, OFFERED = range(4)
"""The answers to `Submit`.

An offered call is queued, but a thread that waits for it may `Withdraw` it and run it inline.
"""


class RanInline(Request):
    """A batch has ended that the asker was told to run."""

    key: int


class Withdraw(Request):
    """Takes a queued call back. Answers whether it had not been sent."""

    key: CallKey


class Interrupt(Request):
    key: CallKey


class SaveCheckpoint(Request):
    item: int
    payload: Payload


class TellReads(Request):
    """The files that a traced call has read, for its caller."""

    reads: Any


class Waiting(Request):
    """Says that a thread is blocked on these calls, or with no keys that it no longer is.

    It is a worker's main thread, or the driver's thread that runs the call `within`.
    """

    keys: list[CallKey]
    needs_all: bool
    within: int | None


class CanProgress(Request):
    """Answers whether any call of `remote_do` can get further by itself, or None if all have ended.

    That is the asker's own, and those that workers have made for it. See `workers.coordinator.stuck_calls`.
    """

    own: list[tuple[CallKey, Target]]
    """The asker's own calls, as `ListBackground` gives them."""
    group: str | None
    """A group's name, if only the calls that may need that group count."""
    script_only_waits: bool
    """Whether the calls to id 1 are all waiting."""


class CountBackground(Request):
    """A runner says that a call of its `remote_do` has begun, or ended."""

    change: int


class ListBackground(Request):
    """Asks a runner for each unfinished call of its `remote_do`: the key of what it needs next, and its target."""


class Meet(Request):
    """Answers, once every rank has asked, with the asker's rank and the value of each."""

    value: Any


class RankRaised(Request):
    """A rank has raised. It says so before it cleans up, which may make the others fail too, or never end."""

    outcome: int
    error: Payload
    lost_a_peer: bool


class RunCall(Request):
    key: int
    spec: CallSpec
    caller: Any


class CallStarted(Request):
    key: int
    worker: int


class CallReturned(Request):
    key: int


class CallPrinted(Request):
    key: int
    data: bytes


class CallShortened(Request):
    key: int
    keep: int


class CallSaved(Request):
    key: int
    item: int
    checkpoint: Payload


class CallRead(Request):
    key: int
    reads: Any


class CallFinished(Request):
    key: int
    outcome: int
    payload: Payload
    seconds: float


class CallFailed(Request):
    key: int
    error: Payload
    fault: int
    item: int


class CheckNeeds(Request):
    """Answers, for each need, why no worker of this pool can ever meet it, or nothing."""

    target: Any
    needs: Any


class Holdings(Request):
    """Answers with the running call's need, and the id and share of each worker that it holds, this one first."""


class RunBeside(Request):
    """A call has a worker that it holds run a command. Answers with the exit code and the end of the output."""

    worker: int
    command: str
    variables: Any
    cores: Any


class EndBeside(Request):
    """Tells a worker that it is no longer held."""
