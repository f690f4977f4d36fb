"""Interrupting a call, and the children that it forks."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType

from workers.cpython import set_signal_handler
from workers.snapshot.import_hooks import is_importing
from workers.worker import board
from workers.worker.running import Running, TimedOut

# A child that a call forks can be ended by a signal, as the child of a script can.


def default_signals_in_children(numbers: Collection[signal.Signals]) -> None:
    """Give forked children the default action for these signals, which this process catches.

    They are blocked around a fork, as Python forgets one that reaches a new child. `multiprocessing.Pool` would then
    wait for ever for a process that it terminated before that had first run.
    """
    if sys.platform == "win32":
        return
    forking = threading.local()

    def block() -> None:
        forking.blocked = numbers  # in case an interrupt is raised in the next line
        forking.blocked = set(numbers) - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, forking.blocked)

    def restore_defaults() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


# An interrupt is raised only inside user code, and only in the call that it was meant for.


def install_handler(call: Running) -> Callable[[], object]:
    """Install the interrupt handler. Returns a function that puts it back, in case a call has replaced it."""
    reinstall = functools.partial(set_signal_handler, int(signal.SIGINT), functools.partial(on_interrupt, call))
    reinstall()
    return reinstall


def on_interrupt(call: Running, number: int, frame: FrameType | None) -> None:
    cells = call.cells
    reason, cells[board.SIGNAL_REASON] = cells[board.SIGNAL_REASON], 0
    if not cells[board.ARMED]:
        return
    if reason and (cells[board.SIGNAL_TICKET], cells[board.SIGNAL_ITEM]) != (cells[board.STARTED], cells[board.ITEM]):
        return
    if reason == board.FOR_WARNING:
        call.on_warning()
    elif reason and is_importing(frame):  # a half-imported NumPy would spoil this runner for all later calls
        call.timed_out |= reason == board.FOR_TIMEOUT
        cells[board.SIGNAL_REASON] = board.ASK_AGAIN
    elif reason == board.FOR_TIMEOUT:
        call.timed_out = True
        raise TimedOut
    else:
        raise KeyboardInterrupt
