"""The future of one call. It shares no lock with the thread that ends it: `workers.threads` says why.

`concurrent.futures.wait` and `as_completed` reach into a future's `_condition`, `_state` and `_waiters`. Here those
stand in for the base class's.

A thread that waits for futures tells the coordinator, which looks for deadlocks.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from typing import Any, NoReturn, Protocol, TypeVar, cast

from workers import cpython
from workers.client.base import Client
from workers.client.options import Duration, wait_limit
from workers.client.packing import PackedCall, pack_value, unpack_outcome
from workers.client.state import pending_of, waits_of
from workers.errors import WorkersError
from workers.observe.tail import Tail
from workers.protocol import messages
from workers.protocol.calls import DRIVER_ID, Call, CallSpec, Fault, Target
from workers.protocol.parcel import Payload, private_copy
from workers.threads import OUTCOME, Once, in_background, no_other_thread_runs_user_code, why_starved

# Telling the coordinator which futures a thread is blocked on, so that it can see cycles of waits.
# A wrong report fails a program that would have finished. So a wait that anything else might end is not reported.

_FIRST_LOOK, _LATER_LOOKS = 0.1, 0.5
"""Seconds between reports of a wait. Each costs time in proportion to the futures, so a short wait gets none."""
_OFFER_LOOKS = 0.02


class PendingCall(Protocol):
    def first_blocker(self) -> Call | None: ...
    def run_offered(self) -> None: ...


class Pending(Protocol):
    _client: Client

    @property
    def _call(self) -> PendingCall | None: ...
    def done(self) -> bool: ...


def block_on(client: Client, calls: Sequence[Call], wait: Callable[[], bool], *, needs_all: bool) -> bool:
    waits = waits_of(client)
    try:
        waits.note_blocked(True)
        client.waiting_for(calls, needs_all=needs_all)
        return wait()
    finally:
        waits.note_blocked(False)
        client.waiting_for(())


def wait_and_help(futures: Collection[Pending], wait: Callable[[Any], bool], timeout: float | None = None) -> bool:
    """Call `wait(timeout)`. On a worker, this thread meanwhile runs the held-back calls that would have run inline."""
    client = next((future._client for future in futures if future._call is not None), None)
    if client is None or client.my_id == DRIVER_ID:
        return wait(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    pending = pending_of(client)
    while pending.holds_any_back or pending.has_offers:  # in this order, as a call is offered while still held back
        _run_offered(client, futures)
        left = max(0.0, deadline - time.monotonic())
        if (ended := wait(min(left, _OFFER_LOOKS))) or not left:
            return ended
    return wait(None if timeout is None else max(0.0, deadline - time.monotonic()))


def block_on_several(futures: Collection[Pending], plain_wait: Callable[[float], bool], *, needs_all: bool) -> bool:
    """Block for `concurrent.futures.wait` or `as_completed`, and report the wait. `futures` are ours among theirs."""
    wait = functools.partial(wait_and_help, futures, plain_wait)
    ended = wait(_FIRST_LOOK)
    while not ended:
        if why := why_starved():  # a helper thread is to end this wait
            raise WorkersError(why)
        # Afresh at each look, since what a held-back call waits for changes. It stands long enough to count.
        client, calls = _to_report(futures, needs_all=needs_all)
        look = functools.partial(wait, _LATER_LOOKS)
        ended = look() if client is None else block_on(client, calls, look, needs_all=needs_all)
    return True


def report_awaits(loop: Any, client: Client, awaited: list[Any]) -> None:
    """Tell the coordinator which futures the event loop awaits, repeatedly, for as long as it awaits any."""
    if awaited:
        _run_offered(client, awaited)
        owner, calls = (None, []) if cpython.may_wake_by_itself(loop) else _to_report(awaited, needs_all=False)
        client.waiting_for(calls if owner is client else ())
        loop.call_later(_FIRST_LOOK, report_awaits, loop, client, awaited)


def _run_offered(client: Client, futures: Iterable[Pending]) -> None:
    if pending_of(client).has_offers:
        for call in [future._call for future in futures]:
            if call is not None:
                call.run_offered()


def _to_report(futures: Iterable[Pending], *, needs_all: bool) -> tuple[Client | None, list[Call]]:
    unfinished = [(future, future._call) for future in futures if not future.done()]
    if (client := next((future._client for future, call in unfinished if call is not None), None)) is None:
        return None, []
    own = [call for future, call in unfinished if call is not None and future._client is client]
    # Another library's futures cannot be seen from here, but it takes a thread to finish one.
    if not needs_all and not (len(own) == len(unfinished) and no_other_thread_runs_user_code()):
        return None, []
    if client.my_id == DRIVER_ID and client.serving() is None:  # nobody can be waiting for this thread
        return client, cast(list[Call], own)
    # The coordinator does not know a call that is held back, so it is told of one that stands in that one's way.
    return client, [call.first_blocker() or cast(Call, call) for call in own]


# The future

T = TypeVar("T")

_CLAIM, _CALLBACKS = "claim", "callbacks"
"""Keys in a future's `_facts`. Starting and cancelling each try to set the claim, and the first wins."""
_PAYLOAD = "payload"
_RUNNING, _CANCELLED = "RUNNING", "CANCELLED_AND_NOTIFIED"
_NOTHING = CallSpec(b"", b"", size=0)


class Future(Once, concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` that can also be awaited. `cancel` works until the call has been sent."""

    worker: int | None = None
    """The id of the worker that runs or ran the call. None while it waits for one."""
    _saved_as: tuple[str, object] | None = None
    """The name under which a named cluster has it, and what tells it from a later entry of that name."""
    _output: Tail | None = None
    _call: "FutureCall | None" = None
    _client: Client

    @property
    def logs(self) -> str:
        """What this call has printed, on both streams. Complete once the call is done."""
        return "" if self._output is None else self._output.text()

    def interrupt(self) -> None:
        """Cancel the call if it waits. If it runs, raise KeyboardInterrupt in it; after 5 s its runner is killed."""
        if not self.cancel() and (call := self._call) is not None:
            call.interrupt()

    def cancel(self) -> bool:
        call = self._call
        if _CLAIM not in self._facts and not self.done() and (call is None or call.may_cancel()):
            self._facts.setdefault(_CLAIM, _CANCELLED)
        if self.cancelled():
            self._call = None
            if call is not None:  # it may stay in a queue for a while yet
                call.spec = _NOTHING._replace(target=call.spec.target)
            self.settle(error=CancelledError())
            self._run_callbacks()
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._facts.get(_CLAIM) is _CANCELLED

    def running(self) -> bool:
        return self._facts.get(_CLAIM) is _RUNNING and not self.done()

    def result(self, timeout: Duration | None = None) -> T:
        value, error = self._facts.get(OUTCOME) or self._await_outcome(timeout)
        if error is None:
            return value  # type: ignore[no-any-return]
        try:
            raise CancelledError if self.cancelled() else error
        finally:
            del error, self  # or the traceback and the error would hold each other

    def exception(self, timeout: Duration | None = None) -> BaseException | None:
        error = self._await_outcome(timeout)[1]
        if self.cancelled():
            raise CancelledError
        return error

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        pending = self._facts.setdefault(_CALLBACKS, [])
        if self.done():
            call_back(fn, self)
            return
        pending.append(fn)
        # Never on the thread that finished the call: that may be the one that serves every link.
        self.listen(lambda: self.cancelled() or in_background(self._run_callbacks))  # type: ignore[func-returns-value]
        if self.cancelled():
            self._run_callbacks()

    def set_running_or_notify_cancel(self) -> bool:
        if not self.cancelled() and (self.running() or self.done()):
            raise RuntimeError("Future in unexpected state")
        return self._facts.setdefault(_CLAIM, _RUNNING) is _RUNNING

    def set_result(self, result: T) -> None:
        if not self.settle(result):
            raise InvalidStateError(f"{self!r} has ended")

    def set_exception(self, exception: BaseException | None) -> None:
        if not self.settle(error=exception):
            raise InvalidStateError(f"{self!r} has ended")

    def __repr__(self) -> str:
        value, error = self._facts.get(OUTCOME, (None, None))
        ended = f"finished raised {type(error).__name__}" if error else f"finished returned {type(value).__name__}"
        state = (
            "cancelled" if self.cancelled() else ended if self.done() else "running" if self.running() else "pending"
        )
        return f"<Future at {id(self):#x} state={state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a future can be sent only as an argument of a single call, by itself or inside plain lists, tuples and"
            " dicts (not subclasses), or as a map's item. Elsewhere use its result()"
        )

    def __await__(self) -> Generator[Any, None, T]:
        wrapped = asyncio.wrap_future(self)
        awaited = _awaited.setdefault(loop := wrapped.get_loop(), [])
        awaited.append(self)
        if len(awaited) == 1 and self._call is not None and (self._client.my_id != 1 or self._client.serving()):
            loop.call_later(0.1, report_awaits, loop, self._client, awaited)
        try:
            return (yield from wrapped)
        finally:
            awaited.remove(self)
            if not awaited:
                del _awaited[loop]
            if hasattr(self, "_client"):
                self._client.waiting_for(())

    def _await_outcome(self, timeout: Duration | None) -> tuple[Any, BaseException | None]:
        call = self._call
        if call is not None:
            self._client.check_can_wait()
        if call is not None and timeout is None:
            call.wait_for_inputs()
            block_on(self._client, [call], self._wait, needs_all=True)
        elif not wait_and_help([self], self._wait, wait_limit(timeout)):
            raise TimeoutError
        return self.outcome()

    def _payload_to_come(self) -> Once:
        """The result's payload as it arrives, for a call that depends on it. The user may change the object at once."""
        return self._facts.setdefault(_PAYLOAD, Once())  # type: ignore[no-any-return]

    def _has_callbacks_to_wait_for(self) -> bool:
        """Whether any callbacks have yet to finish, unless this thread is the one that is running them."""
        return bool(self._facts.get(_CALLBACKS)) and self._facts.get("calling back") != [threading.get_ident()]

    def _run_callbacks(self) -> None:
        """Run the callbacks in order, though several threads may come here. Each stays listed while it runs."""
        pending, mine = self._facts.get(_CALLBACKS), [threading.get_ident()]
        while pending and self._facts.setdefault("calling back", mine) is mine:
            try:
                while pending:
                    try:
                        call_back(pending[0], self)
                    finally:
                        del pending[0]
            finally:
                del self._facts["calling back"]

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """The state for asyncio, from Python 3.15: whether it is done, whether cancelled, its result and its error."""
        value, error = (None, None) if self.cancelled() else self._facts.get(OUTCOME, (None, None))
        return self.done() or self.cancelled(), self.cancelled(), value, error

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        return _ConditionStandIn(self)

    @property
    def _waiters(self) -> Any:  # type: ignore[override]
        return _ConditionStandIn(self)

    @property
    def _state(self) -> str:  # type: ignore[override]
        """The future's state as it was when this thread acquired the condition."""
        return self._facts.get(threading.get_ident()) or _ConditionStandIn(self).state


class FutureSet:
    """A weak set of futures. Unlike a WeakSet it runs no Python code when one goes, where a Ctrl-C would be lost."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Future[Any]]] = set()

    def add(self, future: Future[Any]) -> None:
        self._references.add(weakref.ref(future, self._references.discard))

    def alive(self) -> list[Future[Any]]:
        return [future for reference in self._references.copy() if (future := reference()) is not None]


class _ConditionStandIn:
    """A future's `_condition` with no lock. It remembers the future's state, and tells a waiter what came since."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    @property
    def state(self) -> str:
        future = self._future
        if future.done():
            return _CANCELLED if future.cancelled() else "FINISHED"
        return _RUNNING if future.running() else "PENDING"

    def acquire(self) -> None:
        self._future._facts[threading.get_ident()] = self.state

    def release(self, *_: object) -> None:
        self._future._facts.pop(threading.get_ident(), None)

    __enter__, __exit__ = acquire, release

    def append(self, waiter: Any) -> None:
        future = self._future
        if future._state in (_CANCELLED, "FINISHED"):
            return
        if not (listeners := vars(waiter).setdefault("listeners", {})):
            wait, needs_all = waiter.event.wait, not getattr(waiter, "stop_on_exception", True)
            waiter.event.wait = lambda timeout=None: (
                block_on_several(listeners, wait, needs_all=needs_all)
                if timeout is None
                else wait_and_help(listeners, wait, timeout)
            )
        listeners[future] = functools.partial(in_background, self._tell, waiter)  # a waiter has locks of its own
        future.listen(listeners[future])

    def remove(self, waiter: Any) -> None:
        if (listener := vars(waiter).get("listeners", {}).pop(self._future, None)) is not None:
            self._future.stop_listening(listener)

    def _tell(self, waiter: Any) -> None:
        future = self._future
        if future.cancelled():
            waiter.add_cancelled(future)
        elif future.outcome()[1]:
            waiter.add_exception(future)
        else:
            waiter.add_result(future)


_awaited: dict[Any, list[Future[Any]]] = {}
"""The futures that each event loop is awaiting."""


def call_back(callback: Callable[[Any], object], future: Future[Any]) -> None:
    try:
        callback(future)
    except Exception:
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)


class FutureCall(Call):
    def __init__(
        self, client: Client, packed: PackedCall, target: Target, timeout: float | None, awaited: bool = False
    ) -> None:
        function, arguments, flags, self.script_state, name = packed
        state = self.script_state.number
        fields = (
            function,
            arguments,
            flags,
            target,
            timeout,
            state,
            awaited,
            None,
            1,
            0,
            False,
            "",
            0.0,
            name,
            None,
            None,
        )
        self.spec = tuple.__new__(CallSpec, fields)  # twice as quick as its own constructor
        self.future: Future[Any] = Future()
        self.future._call, self.future._client = self, client

    def submit(self) -> None:
        self.future._client.submit(self)

    def may_cancel(self) -> bool:
        return self.future._client.may_cancel(self)

    def interrupt(self) -> None:
        self.future._client.interrupt(self)

    def wait_for_inputs(self) -> None:
        """Wait for the futures among the arguments. `submitting.Dependent` implements this and the next two methods."""

    def run_offered(self) -> None:
        pass

    def first_blocker(self) -> "FutureCall | None":
        return None

    def starting(self, worker: int) -> bool:
        future = self.future
        if future._facts.setdefault(_CLAIM, _RUNNING) is _RUNNING:
            future.worker = worker or None
            return True
        in_background(future.cancel)  # whoever cancelled it may have been stopped half way
        return False

    def returned(self) -> None:
        if self.future._facts.get(_CLAIM) is _RUNNING:
            self.future.worker = None
            del self.future._facts[_CLAIM]

    def printed(self, data: bytes) -> None:
        if self.future._output is None:
            self.future._output = Tail()
        self.future._output.append(data)

    def finished(self, outcome: int, payload: Payload, seconds: float) -> None:
        future = self.future
        future._call = None
        if outcome == messages.PLAIN and future._output is None and _PAYLOAD not in future._facts:
            future.settle(pickle.loads(payload))  # type: ignore[arg-type]
        else:
            worker, timeout = future.worker, self.spec.timeout
            in_background(_deliver, future, outcome, payload, lambda: unpack_outcome(outcome, payload, worker, timeout))

    def failed(self, error: Exception, fault: Fault, item: int) -> None:
        self.future._call = None
        if self.starting(self.future.worker or 0):
            self.future.settle(error=error)


def _deliver(future: Future[Any], outcome: int, payload: Payload, unpack: Callable[[], Any]) -> None:
    if future._output is not None:
        future._client.after_output(briefly=outcome > messages.VALUE)  # a timeout or an interrupt must not wait
    try:
        value = unpack()
    except Exception as error:
        future.settle(error=error.with_traceback(None))
    else:
        if (wanted := future._facts.pop(_PAYLOAD, None)) is not None:
            if outcome <= messages.VALUE:
                wanted.settle(private_copy(payload))
            else:  # a gang's results come in a bundle, which is no pickle
                with contextlib.suppress(Exception):  # the call that wants it tries again, and fails with the error
                    wanted.settle(pack_value(future._client, "The value of a future", value))
        future.settle(value)
