"""Signals in a runner. An interrupt is raised only inside user code, and only in the call that it was meant for."""

import _signal  # type: ignore[import-not-found]
import functools
import os
import signal
import time
from collections.abc import Callable

from workers import board
from workers.board import Cells
from workers.running import Running, TimedOut

WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""How schedulers say that a job will be stopped soon."""
_WARNING_SPREAD = 1.0
"""A scheduler's signal reaches the supervisor within this long of reaching the runner."""


def install(call: Running) -> Callable[[], object]:
    """Returns the function that puts the interrupt handler back, in case a call has replaced it."""
    for number in WARNINGS:
        signal.signal(number, functools.partial(_on_warning, call.cells))
    # The C function: the wrapper in `signal` spends microseconds on enums, and this runs before every call.
    reinstall = functools.partial(_signal.signal, int(signal.SIGINT), functools.partial(_on_interrupt, call))
    reinstall()
    return reinstall


def uninstall() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in WARNINGS:
        signal.signal(number, signal.SIG_DFL)


def _on_interrupt(call: Running, *_: object) -> None:
    cells = call.cells
    reason, cells[board.SIGNAL_REASON] = cells[board.SIGNAL_REASON], 0
    if not cells[board.ARMED]:
        return
    if reason and (cells[board.SIGNAL_TICKET], cells[board.SIGNAL_ITEM]) != (cells[board.STARTED], cells[board.ITEM]):
        return
    if reason == board.FOR_WARNING:
        call.on_warning()
    elif reason == board.FOR_TIMEOUT:
        call.timed_out = True
        raise TimedOut
    else:
        raise KeyboardInterrupt


def _on_warning(cells: Cells, number: int, _: object) -> None:
    """A scheduler signals every process of the job, and the supervisor speaks for them. Sent here alone, it kills."""
    give_up = time.monotonic() + _WARNING_SPREAD
    while not cells[board.WARNED]:
        if time.monotonic() > give_up:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        time.sleep(0.005)
