"""The signals that warn or end a worker, in its runner and in its supervisor."""

import sys

assert sys.platform != "win32"

import asyncio
import functools
import os
import signal
import time
from collections.abc import Callable

from workers.net.spinning import SpinningSelector
from workers.worker import board, interrupts
from workers.worker.board import Cells
from workers.worker.interrupts import default_signals_in_children
from workers.worker.running import Running

WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""How schedulers say that a job will be stopped soon."""
FAREWELLS = (signal.SIGINT, signal.SIGHUP)
"""The signals that end a worker at once."""
_WARNING_SPREAD = 1.0
"""The seconds within which a scheduler's signal reaches the supervisor, once it has reached the runner."""


class EventLoop(asyncio.SelectorEventLoop):
    """A supervisor's event loop, which has `add_signal_handler`."""

    def __init__(self) -> None:
        super().__init__(SpinningSelector())


def install(call: Running) -> Callable[[], object]:
    """Install a runner's signal handlers. Returns a function that puts back the interrupt's, if a call replaced it."""
    for number in WARNINGS:
        signal.signal(number, functools.partial(_on_warning, call.cells))
    default_signals_in_children(WARNINGS)
    return interrupts.install_handler(call)


def uninstall() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _on_warning(cells: Cells, number: int, _: object) -> None:
    """Handle a warning signal in a runner: ignore it if the supervisor got it too, and otherwise die of it.

    A scheduler signals every process of the job, and the supervisor speaks for them.
    """
    give_up = time.monotonic() + _WARNING_SPREAD
    while not cells[board.WARNED]:
        if time.monotonic() > give_up:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        time.sleep(0.005)
