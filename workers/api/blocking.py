"""Telling the coordinator which futures a thread is blocked on, so that it can see cycles of waits.

A wrong report fails a program that would have finished. So a wait that anything else might end is not reported.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, cast

from workers import cpython
from workers.client.base import Client
from workers.errors import WorkersError
from workers.protocol.calls import DRIVER_ID, Call
from workers.threads import no_other_thread_runs_user_code, why_starved

_FIRST_LOOK, _LATER_LOOKS = 0.1, 0.5
"""A look costs time in proportion to the number of futures, so a short wait gets none."""
_OFFER_LOOKS = 0.02
_MAIN = threading.main_thread()


class PendingCall(Protocol):
    def first_blocker(self) -> Call | None: ...
    def run_offered(self) -> None: ...


class Pending(Protocol):
    _client: Client

    @property
    def _call(self) -> PendingCall | None: ...
    def done(self) -> bool: ...


def block_on(client: Client, calls: Sequence[Call], wait: Callable[[], bool], *, needs_all: bool) -> bool:
    on_main_thread = threading.current_thread() is _MAIN
    try:
        client.is_blocked |= on_main_thread
        client.waiting_for(calls, needs_all=needs_all)
        return wait()
    finally:
        client.is_blocked &= not on_main_thread
        client.waiting_for(())


def wait_and_help(futures: Collection[Pending], wait: Callable[[Any], bool], timeout: float | None = None) -> bool:
    """`wait(timeout)`. On a worker, this thread meanwhile runs the held-back calls that would have run inline."""
    client = next((future._client for future in futures if future._call is not None), None)
    if client is None or client.my_id == DRIVER_ID:
        return wait(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while client.held_back or client.offered:  # in this order, as a call joins the second before it leaves the first
        _run_offered(client, futures)
        left = max(0.0, deadline - time.monotonic())
        if (ended := wait(min(left, _OFFER_LOOKS))) or not left:
            return ended
    return wait(None if timeout is None else max(0.0, deadline - time.monotonic()))


def block_on_several(futures: Collection[Pending], plain_wait: Callable[[float], bool], *, needs_all: bool) -> bool:
    """For `concurrent.futures.wait` and `as_completed`. `futures` are those of ours among theirs."""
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
    """Again and again, for as long as the loop awaits any."""
    if awaited:
        _run_offered(client, awaited)
        owner, calls = (None, []) if cpython.may_wake_by_itself(loop) else _to_report(awaited, needs_all=False)
        client.waiting_for(calls if owner is client else ())
        loop.call_later(_FIRST_LOOK, report_awaits, loop, client, awaited)


def _run_offered(client: Client, futures: Iterable[Pending]) -> None:
    if client.offered:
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
