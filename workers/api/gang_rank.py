"""A gang's side on the worker: one rank, with its variables, and nothing of it left for the next call."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from workers.client.base import current
from workers.errors import Requeue
from workers.execution.running import current_call
from workers.protocol import messages, requests
from workers.serialize.failures import dumps_error

_LOST_A_PEER = re.compile(r"(?i)(closed|reset) by (remote )?peer|broken pipe|remote process exited|connection refused")
"""Gloo and NCCL raise plain RuntimeErrors."""


def run_rank(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from workers.net.rendezvous import variables_of_rank

    call, client = current_call(), current()
    assert call is not None
    call.stop_clock()  # another rank may still be importing
    variables = variables_of_rank(lambda value: client.ask(requests.Meet(value)))
    call.begin_item(int(variables["RANK"]))
    with _exported(variables), _leaving_no_process_group():
        try:
            try:
                if call.timeout is not None:
                    call.start_clock(call.timeout)
                return f(*args, **kwargs)
            finally:
                # The gang's stop must not tear the clean-up. The runner puts its handler back for the next call.
                signal.signal(signal.SIGINT, lambda *_: None)
        except BaseException as error:
            outcome = messages.REQUEUED if isinstance(error, Requeue) else messages.RAISED
            outcome = messages.TIMED_OUT if call.timed_out else outcome
            client.ask(requests.RankRaised(outcome, dumps_error(error, call.place), _has_lost_a_peer(error)))
            raise


def _has_lost_a_peer(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | EOFError) or type(error).__name__ == "DistNetworkError":
        return True
    return isinstance(error, RuntimeError) and bool(_LOST_A_PEER.search(str(error.args)))


@contextlib.contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _leaving_no_process_group() -> Iterator[None]:
    """torch refuses to make its default group twice, and its programs count on their process's end to remove it."""
    was_there = _has_process_group()
    try:
        yield
    finally:
        if not was_there and _has_process_group():
            sys.modules["torch.distributed"].destroy_process_group()
        elif not was_there:
            # A start that failed has used up a name, and under the next one this rank would not find the others.
            with contextlib.suppress(KeyError, AttributeError):
                sys.modules["torch.distributed.distributed_c10d"]._world.group_count = 0


def _has_process_group() -> bool:
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())
