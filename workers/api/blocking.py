"""Telling the coordinator which futures a thread is blocked on, so that it can see cycles of waits.

A wrong report fails a program that would have finished. So a wait that anything else might end is not reported.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from workers import cpython
from workers.client.base import Client
from workers.protocol.calls import Call
from workers.threads import no_other_thread_runs_user_code

_FIRST_LOOK, _LATER_LOOKS = 0.1, 0.5
"""A look costs time in proportion to the number of futures, so a short wait gets none."""
_MAIN = threading.main_thread()


class Pending(Protocol):
    _client: Client

    @property
    def _call(self) -> Call | None: ...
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


def block_on_several(futures: Collection[Pending], wait: Callable[[float], bool], *, needs_all: bool) -> bool:
    """For `concurrent.futures.wait` and `as_completed`. `futures` are those of ours among theirs."""
    ended = wait(_FIRST_LOOK)
    while not ended:
        client, calls = _to_report(futures, needs_all=needs_all)
        if client is None:
            ended = wait(_LATER_LOOKS)
        else:
            ended = block_on(client, calls, lambda: _until_one_ends(calls, futures, wait), needs_all=needs_all)  # noqa: B023
    return True


def report_awaits(loop: Any, client: Client, awaited: list[Any]) -> None:
    """Again and again, for as long as the loop awaits any."""
    if awaited:
        owner, calls = (None, []) if cpython.may_wake_by_itself(loop) else _to_report(awaited, needs_all=False)
        client.waiting_for(calls if owner is client else ())
        loop.call_later(_FIRST_LOOK, report_awaits, loop, client, awaited)


def _until_one_ends(calls: Sequence[Call], futures: Collection[Pending], wait: Callable[[float], bool]) -> bool:
    """Returns whether the whole wait is over. The report has to stand for a while to count."""
    while not wait(_LATER_LOOKS):
        if sum(future._call is not None for future in futures) != len(calls):
            return False
    return True


def _to_report(futures: Iterable[Pending], *, needs_all: bool) -> tuple[Client | None, list[Call]]:
    unfinished = [(future, future._call) for future in futures if not future.done()]
    if (client := next((future._client for future, call in unfinished if call is not None), None)) is None:
        return None, []
    calls = [call for future, call in unfinished if call is not None and future._client is client]
    # Another library's futures cannot be seen from here, but it takes a thread to finish one.
    is_sure = needs_all or (len(calls) == len(unfinished) and no_other_thread_runs_user_code())
    return (client, calls) if is_sure else (None, [])
